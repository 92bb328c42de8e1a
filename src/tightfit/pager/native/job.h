// What to page. The gateway's process writes it to a file, after room for the counters (job.py),
// and names that file in TIGHTFIT_PAGER_JOB.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "counters.h"

namespace tightfit {

struct Job {
    struct Tensor {
        std::string name, path;
        uint64_t offset, matrix_bytes, experts;
    };

    Counters* counters;  // mapped until the process ends
    uint64_t pool_bytes;
    uint64_t readers;
    std::vector<Tensor> tensors;
};

Job read_job();

}  // namespace tightfit
