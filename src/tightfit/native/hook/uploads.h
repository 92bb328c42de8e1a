// Supplies the experts that the engine copies to a GPU for a prompt's batch.
//
// The engine asks for them run by run, from the mapped file. Those copies are asynchronous, so they
// can wait until the GPU is about to compute. By then all are known, and are read in parallel.
#pragma once

#include <map>
#include <vector>

#include "experts.h"

namespace tightfit {

class Uploads {
public:
    // The engine's own functions for one GPU's backend.
    struct Gpu {
        ggml::Backend* backend;
        ggml::SetTensor set_tensor;
        void (*synchronize)(ggml::Backend*);
    };

    Uploads(Experts& experts, Counters& counters) : experts_(experts), counters_(counters) {}

    // Takes over a copy of whole experts. Any other is left to the engine.
    bool defer(const Gpu&, ggml::Tensor* to, const void* from, size_t offset, size_t size);

    // Carries out the deferred copies. Throws if an expert cannot be read.
    void flush(const Gpu&);

private:
    struct Copy {
        ggml::Tensor* to;
        size_t offset, stack;
        int expert;
    };

    void note_progress(size_t stack, size_t experts_used);

    Experts& experts_;
    Counters& counters_;
    std::map<ggml::Backend*, std::vector<Copy>> deferred_;
    size_t layer_ = 0, stacks_done_ = 0;
};

}  // namespace tightfit
