// What to page. The gateway's process writes it to a file (job.py), which TIGHTFIT_PAGER_JOB names:
// the counters, the number of use counters and those, and then these fields as text.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "counters.h"

namespace tightfit {

struct Job {
    struct Tensor {
        std::string name, path;
        uint64_t offset, bytes;
    };

    struct Layer {
        uint64_t experts;
        std::atomic<uint64_t>* uses;  // a shared counter for each expert
        std::vector<Tensor> stacks;
    };

    struct HotExpert {
        uint64_t layer, expert, per_million_tokens;
    };

    Counters* counters;  // mapped until the process ends
    uint64_t pool_bytes;
    uint64_t readers;
    std::vector<Layer> layers;
    std::vector<Tensor> dense;
    std::vector<HotExpert> hot_set;  // the hottest first
};

Job read_job();

}  // namespace tightfit
