#include "pager.h"

#include "routing.h"

namespace tightfit {
namespace {

using ggml::Tensor;

// Rows computed between two looks at the readers. Few enough to stay in the CPU's cache.
constexpr size_t kBatchRows = 256;

}  // namespace

ggml::Status Pager::compute(const ggml::NodeRunner& run) {
    std::lock_guard lock(experts_.mutex);
    const Stopwatch computing(counters_.graph_nanoseconds);
    Tensor** next = run.graph->nodes;
    Tensor** const end = next + run.graph->node_count;
    const std::vector<Layer> layers = find_layers(*run.graph);
    shared_.forget();  // what a failed graph left
    for (size_t i = 0; i < layers.size(); ++i) {
        const Layer& layer = layers[i];
        Tensor** const next_layer = i + 1 < layers.size() ? layers[i + 1].front().place : end;
        // Everything up to the layer's first expert, after which its routing can be read.
        ggml::Status status = shared_.compute_rest(next, layer.front().place, run);
        if (status == ggml::kSuccess) status = compute_layer(layer, next_layer, run);
        if (status != ggml::kSuccess) return status;
        next = layer.back().place + 1;
    }
    return shared_.compute_rest(next, end, run);
}

std::optional<size_t> Pager::stack_of(const Tensor& node) const {
    if (!layout_.computes(node, layout_.mul_mat_id) || !has_plain_rows(node)) return {};
    return experts_.stack_at(reinterpret_cast<uintptr_t>(node.src[0]->data));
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

Pager::Work Pager::divide(const Layer& layer, const Routing& routing) const {
    Work work;
    for (const PagedNode& paged : layer) {
        const Tensor* node = *paged.place;
        const bool joins = !work.stages.empty() &&
                           work.stages.back().back().place + 1 == paged.place &&
                           share_input(*paged.place[-1], *node);
        if (!joins) work.stages.emplace_back();
        work.stages.back().push_back(paged);
        for (size_t expert = 0; expert < routing.rows_of_expert.size(); ++expert) {
            const std::vector<Row>& rows = routing.rows_of_expert[expert];
            if (rows.empty()) continue;
            const ExpertCache::Matrix matrix =
                experts_.cache().matrix(paged.stack, static_cast<int>(expert));
            work.items.push_back(
                {matrix, work.stages.size() - 1, rows.size(), work.products.size()});
            work.products.push_back({node, nullptr, &rows});
        }
    }
    return work;
}

ggml::Status Pager::compute_layer(const Layer& layer, Tensor** next_layer,
                                  const ggml::NodeRunner& run) {
    const Tensor& first = **layer.front().place;
    const size_t index = experts_.layer_of(layer.front().stack);
    const Routing routing(*first.src[2], experts_.stack(layer.front().stack).experts);
    const bool is_prompt = routing.tokens >= kPromptTokens;
    experts_.note_routing(index, routing);

    const Work work = divide(layer, routing);
    ggml::Status status = ggml::kSuccess;
    {
        Feed feed(experts_.cache(), work.items, Experts::kReadAhead);
        if (feed.reading() && !is_prompt) {
            status = shared_.compute_early(*first.src[1], layer.back().place + 1, next_layer, run);
        }
        if (status == ggml::kSuccess) status = compute_experts(work, feed, routing, run);
    }
    experts_.finish_layer(index, routing.experts_used(), is_prompt);
    return status;
}

ggml::Status Pager::compute_experts(const Work& work, Feed& feed, const Routing& routing,
                                    const ggml::NodeRunner& run) {
    std::vector<Product> batch;
    Tensor** next = work.stages.front().front().place;
    for (size_t stage = 0; stage < work.stages.size(); ++stage) {
        const Layer& nodes = work.stages[stage];
        ggml::Status status = operators_.compute(next, nodes.front().place, run);
        const bool is_ours = operators_.begin_experts(nodes.front().place, nodes.size());
        while (status == ggml::kSuccess) {
            batch.clear();
            for (const Feed::Delivery& delivery : feed.next(stage, kBatchRows)) {
                batch.push_back(work.products[delivery.tag]);
                batch.back().weights = delivery.data;
            }
            if (batch.empty()) break;
            const Stopwatch computing(counters_.expert_nanoseconds);
            status = is_ours ? operators_.compute_experts(batch, run)
                             : engine_experts_.compute(batch, run);
        }
        if (status != ggml::kSuccess) return status;
        for (const PagedNode& paged : nodes) clear_rows(**paged.place, routing.unrouted);
        next = nodes.back().place + 1;
    }
    return ggml::kSuccess;
}

}  // namespace tightfit
