#include "attention.h"

#include <cmath>

namespace tightfit::operators {
namespace {

// Enough for 16 threads. It does not follow their number, which so cannot change the result.
constexpr size_t kTasksWanted = 64;
constexpr size_t kShortestChunk = 4 * kTileCells;
constexpr size_t kWidestHead = 1024;
constexpr float kLog2E = 1.44269504f;

bool is_readable(Type type, size_t width) {
    return (type == Type::kF16 || type == Type::kQ8_0 || type == Type::kQ4_0) &&
           width % kGroup == 0 && width <= kWidestHead;
}

}  // namespace

bool Attention::supports(const AttentionInputs& inputs) {
    return is_readable(inputs.key_type, inputs.key_width) &&
           is_readable(inputs.value_type, inputs.value_width) && inputs.depth > 0 &&
           inputs.heads % inputs.kv_heads == 0;
}

void Attention::plan(size_t threads) {
    const size_t queries = inputs_.tokens * inputs_.group();
    block_queries_ = std::min(queries, kMostQueries);
    query_blocks_ = divide_up(queries, block_queries_);
    // A cell holds all KV heads side by side, so a task that takes them all reads straight on.
    const bool few = inputs_.kv_heads * queries <= kMostQueries;
    const size_t least_blocks = inputs_.streams * query_blocks_ * (few ? 1 : inputs_.kv_heads);
    const size_t cells = divide_up(inputs_.depth, divide_up(kTasksWanted, least_blocks));
    chunk_cells_ = std::max(divide_up(cells, kTileCells) * kTileCells, kShortestChunk);
    chunks_ = divide_up(inputs_.depth, chunk_cells_);
    block_heads_ = few && least_blocks * chunks_ >= 4 * threads ? inputs_.kv_heads : 1;
    blocks_ = inputs_.streams * query_blocks_ * inputs_.kv_heads / block_heads_;

    scratch_.divide(threads, attention_scratch_bytes(inputs_, block_heads_, block_queries_));
    const size_t floats = block_heads_ * block_queries_ * (kPartialHeader + inputs_.value_width);
    partials_.divide(chunks_ == 1 ? threads : blocks_ * chunks_, floats * sizeof(float));
    while (chunks_done_.size() < blocks_) chunks_done_.emplace_back();
    for (size_t block = 0; block < blocks_; ++block) chunks_done_[block] = 0;
    tasks_.reset(blocks_ * chunks_, threads, 1);
}

void Attention::run(size_t thread) {
    tasks_.take([&](size_t task, size_t) {
        const size_t block = task / chunks_, chunk = task % chunks_;
        const size_t first_partial = chunks_ == 1 ? thread : block * chunks_;
        const AttentionPart mine = part(block, chunk);
        kernels_.attend(inputs_, mine, scratch_.area(thread),
                        partials_.area<float>(first_partial + chunk));
        if (++chunks_done_[block] == chunks_) merge(mine, first_partial);
    });
}

// The last tokens come first: they see the most cells, and so take the longest.
AttentionPart Attention::part(size_t block, size_t chunk) const {
    const size_t head_blocks = inputs_.kv_heads / block_heads_;
    const size_t stream = block / head_blocks % inputs_.streams;
    const size_t first_query =
        (query_blocks_ - 1 - block / head_blocks / inputs_.streams) * block_queries_;
    return {stream,
            block % head_blocks * block_heads_,
            block_heads_,
            first_query,
            std::min(block_queries_, inputs_.tokens * inputs_.group() - first_query),
            chunk * chunk_cells_,
            std::min((chunk + 1) * chunk_cells_, inputs_.depth)};
}

void Attention::merge(const AttentionPart& part, size_t first_partial) const {
    const size_t width = inputs_.value_width, group = inputs_.group();
    for (size_t row = 0; row < part.kv_heads * part.queries; ++row) {
        const size_t query = part.first_query + row % part.queries;
        const size_t head = (part.first_kv_head + row / part.queries) * group + query % group;
        const size_t token = part.stream * inputs_.tokens + query / group;
        auto partial = [&](size_t chunk) {
            return partials_.area<float>(first_partial + chunk) + row * (kPartialHeader + width);
        };

        // A sink takes its share of the weight, and has no value.
        const float sink = inputs_.sinks ? inputs_.sinks[head] * kLog2E : -INFINITY;
        float largest = sink;
        for (size_t chunk = 0; chunk < chunks_; ++chunk)
            largest = std::max(largest, partial(chunk)[kLargestScore]);
        float total = std::exp2(sink - largest);
        for (size_t chunk = 0; chunk < chunks_; ++chunk)
            total +=
                std::exp2(partial(chunk)[kLargestScore] - largest) * partial(chunk)[kWeightSum];

        float* output = inputs_.output + (token * inputs_.heads + head) * width;
        std::fill_n(output, width, 0.0f);
        for (size_t chunk = 0; chunk < chunks_; ++chunk) {
            const float* each = partial(chunk);
            if (each[kWeightSum] == 0) continue;  // all masked
            const float share = std::exp2(each[kLargestScore] - largest) / total;
            for (size_t i = 0; i < width; ++i) output[i] += share * each[kPartialHeader + i];
        }
    }
}

}  // namespace tightfit::operators
