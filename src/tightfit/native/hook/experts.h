// The model's paged experts: which tensors they are, their cache, and what to read before it is
// asked for. Hold `mutex` to use it: a draft context has backends of its own.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cache/cache.h"
#include "ggml.h"
#include "job.h"
#include "routing.h"

namespace tightfit {

class Experts {
public:
    // Bounds the bytes that a layer has read but not yet used.
    static constexpr size_t kReadAhead = size_t{64} << 20;

    Experts(const Job&, Files&);

    ExpertCache& cache() { return cache_; }
    const Stack& stack(size_t index) const { return stacks_[index]; }
    size_t layer_of(size_t stack) const { return layer_of_stack_[stack]; }
    size_t stacks_in(size_t layer) const { return layers_[layer].stacks.size(); }

    // Notes where the engine believes these weights to be, if they are a paged stack of `file`.
    // Returns whether they are.
    bool note_mapping(const ggml::Tensor& weights, const File& file);

    // The stack that starts at this address of the engine's mapping.
    std::optional<size_t> stack_at(uintptr_t address) const;

    // Counts a router's choice, and ranks the layer's matrices by it.
    void note_routing(size_t layer, const Routing&);

    // After a batch that used `experts_used` of a layer. If that was most of them and the disk
    // fell behind, the next layer is read while the engine computes that layer's attention.
    void finish_layer(size_t layer, size_t experts_used, bool is_prompt);

    std::mutex mutex;

private:
    struct Layer {
        std::vector<size_t> stacks;
        std::atomic<uint64_t>* uses;  // by expert
        bool worth_streaming = true;
    };

    std::vector<Stack> open_stacks(const Job&, Files&);
    void stream(const Layer&, size_t experts);

    std::vector<Layer> layers_;
    std::vector<size_t> layer_of_stack_;
    std::map<std::string, size_t, std::less<>> stack_by_name_;
    std::map<uintptr_t, size_t> stack_by_address_;
    std::vector<Stack> stacks_;
    const Counters& counters_;
    size_t most_streamed_, stream_bytes_;
    uint64_t waited_before_ = 0;
    std::optional<size_t> after_sweep_;  // the layer that follows one that was mostly used
    ExpertCache cache_;
};

}  // namespace tightfit
