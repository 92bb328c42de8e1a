// Attention over a KV cache, divided among the threads by queries and by depth.
#pragma once

#include <atomic>
#include <deque>

#include "kernels.h"
#include "work.h"

namespace tightfit::operators {

class Attention final : public Operator {
public:
    explicit Attention(const Kernels& kernels) : kernels_(kernels) {}

    static bool supports(const AttentionInputs&);

    void begin(const AttentionInputs& inputs) { inputs_ = inputs; }
    void plan(size_t threads) override;
    void run(size_t thread) override;

private:
    AttentionPart part(size_t block, size_t chunk) const;
    void merge(const AttentionPart&, size_t first_partial) const;

    const Kernels& kernels_;
    AttentionInputs inputs_{};
    // A block is some queries of one KV head or of all. A task is one chunk of a block's depth.
    size_t blocks_ = 0, query_blocks_ = 0, block_queries_ = 0, block_heads_ = 0;
    size_t chunks_ = 0, chunk_cells_ = 0;
    std::deque<std::atomic<size_t>> chunks_done_;  // by block
    Scratch scratch_, partials_;
    Tasks tasks_;
};

}  // namespace tightfit::operators
