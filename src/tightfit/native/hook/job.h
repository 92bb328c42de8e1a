// What to page, and which kernels to use. The gateway's process writes it to a file (job.py), which
// TIGHTFIT_NATIVE_JOB names: the counters, the number of use counters and those, and then these
// fields as text.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cache/counters.h"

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

    Counters* counters;     // mapped until the process ends
    uint64_t kernel_level;  // 0 for the engine's arithmetic
    uint64_t pool_bytes;    // 0 for no pager
    uint64_t readers;
    std::vector<Layer> layers;
    std::vector<Tensor> dense;
    std::vector<Tensor> embeddings;  // those in RAM that are not among the dense weights
};

Job read_job();

}  // namespace tightfit
