// Computes the engine's graphs, with the experts coming from the cache instead of the mapped file.
#pragma once

#include <optional>
#include <vector>

#include "experts.h"
#include "matmul.h"
#include "proof.h"
#include "trace.h"

namespace tightfit {

class Pager {
public:
    Pager(Experts& experts, const Layout& layout, Counters& counters)
        : experts_(experts), layout_(layout), counters_(counters) {}

    // Throws if an expert cannot be read. The graph is left as it was found.
    ggml::Status compute(const ggml::NodeRunner&);

private:
    struct PagedNode {
        ggml::Tensor** place;  // in the graph's node list
        size_t stack;
    };
    using Layer = std::vector<PagedNode>;  // the nodes that follow one router's choice

    std::optional<size_t> stack_of(const ggml::Tensor& node) const;
    std::vector<Layer> find_layers(const ggml::Graph&) const;
    ggml::Status compute_layer(const Layer&, const ggml::NodeRunner&);
    ggml::Status compute_experts(const Layer&, const Routing&, const ggml::NodeRunner&);

    Experts& experts_;
    const Layout& layout_;
    Counters& counters_;
    ExpertMatmul matmul_;
    Trace trace_;
};

}  // namespace tightfit
