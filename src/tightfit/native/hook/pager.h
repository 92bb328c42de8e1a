// Computes the engine's graphs, with the experts coming from the cache instead of the mapped file.
#pragma once

#include <optional>
#include <vector>

#include "cache/feed.h"
#include "engine_experts.h"
#include "experts.h"
#include "operators.h"
#include "shared.h"

namespace tightfit {

class Pager {
public:
    Pager(Experts& experts, Operators& operators, const Layout& layout, Counters& counters)
        : experts_(experts),
          operators_(operators),
          layout_(layout),
          counters_(counters),
          shared_(layout, operators) {}

    // Throws if an expert cannot be read. The graph is left as it was found.
    ggml::Status compute(const ggml::NodeRunner&);

private:
    struct PagedNode {
        ggml::Tensor** place;  // in the graph's node list
        size_t stack;
    };
    using Layer = std::vector<PagedNode>;  // the nodes that follow one router's choice

    // A layer's work, expert by expert. Neighbours that share their input (gate and up) form a
    // stage: neither waits for the other.
    struct Work {
        std::vector<Layer> stages;
        std::vector<Product> products;
        std::vector<Feed::Item> items;
    };

    std::optional<size_t> stack_of(const ggml::Tensor& node) const;
    std::vector<Layer> find_layers(const ggml::Graph&) const;
    Work divide(const Layer&, const Routing&) const;
    ggml::Status compute_layer(const Layer&, ggml::Tensor** next_layer, const ggml::NodeRunner&);
    ggml::Status compute_experts(const Work&, Feed&, const Routing&, const ggml::NodeRunner&);

    Experts& experts_;
    Operators& operators_;
    const Layout& layout_;
    Counters& counters_;
    EngineExperts engine_experts_;
    SharedExpert shared_;
};

}  // namespace tightfit
