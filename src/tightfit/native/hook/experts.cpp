#include "experts.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

namespace tightfit {
namespace {

// A prompt's batch counts as no more tokens than this, so it shifts the ranks only gradually.
constexpr size_t kMostTokensPerBatch = 16;
// Streaming takes the slots of the coldest matrices, but no more than this share of the pool.
constexpr size_t kStreamedShare = 8;
constexpr uint64_t kNoticeableWaitNanoseconds = 10'000'000;

}  // namespace

Experts::Experts(const Job& job, Files& files)
    : stacks_(open_stacks(job, files)),
      counters_(*job.counters),
      most_streamed_(job.pool_bytes / kStreamedShare),
      stream_bytes_(most_streamed_ / 4),
      cache_(stacks_, job.pool_bytes, static_cast<int>(job.readers), *job.counters) {}

std::vector<Stack> Experts::open_stacks(const Job& job, Files& files) {
    std::vector<Stack> stacks;
    for (const Job::Layer& layer : job.layers) {
        layers_.push_back({{}, layer.uses});
        for (const Job::Tensor& tensor : layer.stacks) {
            layers_.back().stacks.push_back(stacks.size());
            layer_of_stack_.push_back(layers_.size() - 1);
            stack_by_name_[tensor.name] = stacks.size();
            stacks.push_back({files.open(tensor.path), tensor.offset, tensor.bytes / layer.experts,
                              static_cast<int>(layer.experts)});
        }
    }
    return stacks;
}

bool Experts::note_mapping(const ggml::Tensor& weights, const File& file) {
    const auto found = stack_by_name_.find(std::string_view(weights.name));
    if (found == stack_by_name_.end()) return false;
    const Stack& stack = stacks_[found->second];
    const bool is_stack = stack.file == &file && weights.ne[2] == stack.experts &&
                          weights.nb[2] == stack.matrix_bytes;
    if (is_stack) stack_by_address_[reinterpret_cast<uintptr_t>(weights.data)] = found->second;
    return is_stack;
}

std::optional<size_t> Experts::stack_at(uintptr_t address) const {
    const auto found = stack_by_address_.find(address);
    return found == stack_by_address_.end() ? std::nullopt : std::optional(found->second);
}

void Experts::note_routing(size_t layer, const Routing& routing) {
    const auto tokens = static_cast<double>(std::min(routing.tokens, kMostTokensPerBatch));
    cache_.advance_clock(tokens / static_cast<double>(layers_.size()));
    for (size_t expert = 0; expert < routing.rows_of_expert.size(); ++expert) {
        const size_t rows = routing.rows_of_expert[expert].size();
        if (rows == 0) continue;
        layers_[layer].uses[expert] += rows;
        const double weight =
            tokens * static_cast<double>(rows) / static_cast<double>(routing.tokens);
        for (size_t stack : layers_[layer].stacks) {
            cache_.note_use(cache_.matrix(stack, static_cast<int>(expert)), weight);
        }
    }
}

void Experts::finish_layer(size_t layer, size_t experts_used, bool is_prompt) {
    cache_.end_stream();
    const auto experts = static_cast<size_t>(stacks_[layers_[layer].stacks.front()].experts);
    const bool swept = is_prompt && 2 * experts_used >= experts;
    // The last layer computes only the tokens whose logits are wanted.
    if (std::exchange(after_sweep_, {}) == layer) layers_[layer].worth_streaming = is_prompt;
    const uint64_t waited = counters_.wait_nanoseconds -
                            std::exchange(waited_before_, counters_.wait_nanoseconds.load());
    if (!swept || layer + 1 == layers_.size()) return;
    // Some of a stream is read in vain, so it is only as long as it takes to end the waiting.
    stream_bytes_ = waited > kNoticeableWaitNanoseconds
                        ? std::min(stream_bytes_ + most_streamed_ / 8, most_streamed_)
                        : stream_bytes_ - stream_bytes_ / 8;
    after_sweep_ = layer + 1;
    if (layers_[layer + 1].worth_streaming) stream(layers_[layer + 1], experts_used);
}

// The likeliest experts first, as far as the room goes.
void Experts::stream(const Layer& layer, size_t experts) {
    const size_t first = layer.stacks.front();
    std::vector<int> order(static_cast<size_t>(stacks_[first].experts));
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
        return cache_.rank(cache_.matrix(first, a)) > cache_.rank(cache_.matrix(first, b));
    });
    order.resize(std::min(order.size(), experts));
    size_t room = stream_bytes_;
    for (int expert : order) {
        for (size_t stack : layer.stacks) {
            const ExpertCache::Matrix matrix = cache_.matrix(stack, expert);
            if (cache_.bytes(matrix) > room) return;
            if (cache_.stream(matrix)) room -= cache_.bytes(matrix);
        }
    }
}

}  // namespace tightfit
