#include "pager.h"

#include <algorithm>
#include <string_view>

#include "feed.h"
#include "routing.h"

namespace tightfit {
namespace {

using ggml::Tensor;

constexpr size_t kReadAhead = size_t{64} << 20;
// Rows computed between two looks at the readers. Few enough to stay in the CPU's cache.
constexpr size_t kBatchRows = 256;
// A prompt's batch counts as no more tokens than this, so it shifts the hot set only gradually.
constexpr size_t kMostTokensPerBatch = 16;

}  // namespace

Pager::Pager(const Job& job, const Layout& layout)
    : layout_(layout),
      stacks_(open_stacks(job)),
      cache_(stacks_, job.pool_bytes, static_cast<int>(job.readers), *job.counters) {}

std::vector<Stack> Pager::open_stacks(const Job& job) {
    std::vector<Stack> stacks;
    for (const Job::Tensor& stack : job.tensors) {
        std::unique_ptr<File>& file = files_[stack.path];
        if (!file) file = std::make_unique<File>(stack.path);
        stack_by_name_[stack.name] = stacks.size();
        stacks.push_back({file.get(), stack.offset, stack.matrix_bytes, static_cast<int>(stack.experts)});
    }
    return stacks;
}

ggml::Status Pager::compute(const ggml::NodeRunner& run) {
    std::lock_guard lock(mutex_);
    Tensor** next = run.graph->nodes;
    Tensor** const end = next + run.graph->node_count;
    for (const Layer& layer : find_layers(*run.graph)) {
        // Everything up to the layer's first expert, after which its routing can be read.
        ggml::Status status = run(next, static_cast<size_t>(layer.front().place - next));
        if (status == ggml::kSuccess) status = compute_layer(layer, run);
        if (status != ggml::kSuccess) return status;
        next = layer.back().place + 1;
    }
    return run(next, static_cast<size_t>(end - next));
}

std::optional<size_t> Pager::stack_of(const Tensor& node) const {
    if (node.op != layout_.mul_mat_id) return {};
    if ((node.flags & layout_.compute_flag) != layout_.compute_flag) return {};
    const Tensor& weights = *node.src[0];
    const auto found = stack_by_name_.find(std::string_view(weights.name));
    if (found == stack_by_name_.end()) return {};
    const Stack& stack = stacks_[found->second];
    const bool as_in_file =
        !weights.extra && weights.ne[2] == stack.experts && weights.nb[2] == stack.matrix_bytes;
    if (!as_in_file || !ExpertMatmul::supports(node)) return {};
    return found->second;
}

std::vector<Pager::Layer> Pager::find_layers(const ggml::Graph& graph) const {
    std::vector<Layer> layers;
    const Tensor* ids = nullptr;
    int experts = 0;
    for (Tensor** place = graph.nodes; place != graph.nodes + graph.node_count; ++place) {
        const std::optional<size_t> stack = stack_of(**place);
        if (!stack) continue;
        if ((*place)->src[2] != ids || stacks_[*stack].experts != experts) layers.emplace_back();
        ids = (*place)->src[2];
        experts = stacks_[*stack].experts;
        layers.back().push_back({place, *stack});
    }
    return layers;
}

ggml::Status Pager::compute_layer(const Layer& layer, const ggml::NodeRunner& run) {
    const int experts = stacks_[layer.front().stack].experts;
    const Routing routing(*(*layer.front().place)->src[2], experts);
    const auto tokens = static_cast<double>(std::min(routing.tokens, kMostTokensPerBatch));
    cache_.advance_clock(tokens * static_cast<double>(layer.size()) / static_cast<double>(stacks_.size()));

    // Neighbours with one input (gate and up) form one stage: neither waits for the other.
    std::vector<Layer> stages;
    std::vector<Product> products;
    std::vector<Feed::Item> items;
    for (const PagedNode& paged : layer) {
        const Tensor* node = *paged.place;
        const bool joins = !stages.empty() && stages.back().back().place + 1 == paged.place &&
                           paged.place[-1]->src[1] == node->src[1];
        if (!joins) stages.emplace_back();
        stages.back().push_back(paged);
        for (int expert = 0; expert < experts; ++expert) {
            const std::vector<Row>& rows = routing.rows_of_expert[static_cast<size_t>(expert)];
            if (rows.empty()) continue;
            const ExpertCache::Matrix matrix = cache_.matrix(paged.stack, expert);
            const double share = static_cast<double>(rows.size()) / static_cast<double>(routing.tokens);
            cache_.note_use(matrix, share * tokens);
            items.push_back({matrix, stages.size() - 1, rows.size(), products.size()});
            products.push_back({node, nullptr, &rows});
        }
    }

    Feed feed(cache_, std::move(items), kReadAhead);
    std::vector<Product> batch;
    Tensor** next = layer.front().place;
    for (size_t stage = 0; stage < stages.size(); ++stage) {
        ggml::Status status = run(next, static_cast<size_t>(stages[stage].front().place - next));
        while (status == ggml::kSuccess) {
            batch.clear();
            for (const Feed::Delivery& delivery : feed.next(stage, kBatchRows)) {
                batch.push_back(products[delivery.tag]);
                batch.back().weights = delivery.data;
            }
            if (batch.empty()) break;
            status = matmul_.compute(batch, run);
        }
        if (status != ggml::kSuccess) return status;
        for (const PagedNode& paged : stages[stage]) ExpertMatmul::clear(**paged.place, routing.unrouted);
        next = stages[stage].back().place + 1;
    }
    return ggml::kSuccess;
}

}  // namespace tightfit
