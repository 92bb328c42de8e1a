#include "pager.h"

#include "feed.h"
#include "routing.h"

namespace tightfit {
namespace {

using ggml::Tensor;

// Rows computed between two looks at the readers. Few enough to stay in the CPU's cache.
constexpr size_t kBatchRows = 256;
// Fewer tokens are drafts, or several conversations' next tokens.
constexpr size_t kPromptTokens = 32;

}  // namespace

ggml::Status Pager::compute(const ggml::NodeRunner& run) {
    std::lock_guard lock(experts_.mutex);
    const Stopwatch computing(counters_.graph_nanoseconds);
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
    return ExpertMatmul::supports(node) ? experts_.stack_of(*node.src[0]) : std::nullopt;
}

std::vector<Pager::Layer> Pager::find_layers(const ggml::Graph& graph) const {
    std::vector<Layer> layers;
    const Tensor* ids = nullptr;
    size_t layer = 0;
    for (Tensor** place = graph.nodes; place != graph.nodes + graph.node_count; ++place) {
        const std::optional<size_t> stack = stack_of(**place);
        if (!stack) continue;
        if ((*place)->src[2] != ids || experts_.layer_of(*stack) != layer) layers.emplace_back();
        ids = (*place)->src[2];
        layer = experts_.layer_of(*stack);
        layers.back().push_back({place, *stack});
    }
    return layers;
}

ggml::Status Pager::compute_layer(const Layer& layer, const ggml::NodeRunner& run) {
    const Tensor& first = **layer.front().place;
    const size_t index = experts_.layer_of(layer.front().stack);
    const Routing routing(*first.src[2], experts_.stack(layer.front().stack).experts);
    experts_.note_routing(index, routing);
    trace_.record(index, first);
    const ggml::Status status = compute_experts(layer, routing, run);
    experts_.finish_layer(index, routing.experts_used(), routing.tokens >= kPromptTokens);
    return status;
}

ggml::Status Pager::compute_experts(const Layer& layer, const Routing& routing,
                                    const ggml::NodeRunner& run) {
    ExpertCache& cache = experts_.cache();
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
        for (int expert = 0; expert < experts_.stack(paged.stack).experts; ++expert) {
            const std::vector<Row>& rows = routing.rows_of_expert[static_cast<size_t>(expert)];
            if (rows.empty()) continue;
            items.push_back({cache.matrix(paged.stack, expert), stages.size() - 1, rows.size(), products.size()});
            products.push_back({node, nullptr, &rows});
        }
    }

    Feed feed(cache, std::move(items), Experts::kReadAhead);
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
            const Stopwatch computing(counters_.expert_nanoseconds);
            status = matmul_.compute(batch, run);
        }
        if (status != ggml::kSuccess) return status;
        for (const PagedNode& paged : stages[stage]) ExpertMatmul::clear(**paged.place, routing.unrouted);
        next = stages[stage].back().place + 1;
    }
    return ggml::kSuccess;
}

}  // namespace tightfit
