// Computes the engine's graphs, with the experts coming from the cache instead of the mapped file.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cache.h"
#include "job.h"
#include "matmul.h"
#include "proof.h"

namespace tightfit {

class Pager {
public:
    Pager(const Job&, const Layout&);

    // Throws if an expert cannot be read. The graph is left as it was found.
    ggml::Status compute(const ggml::NodeRunner&);

private:
    struct PagedNode {
        ggml::Tensor** place;  // in the graph's node list
        size_t stack;
    };
    using Layer = std::vector<PagedNode>;  // the nodes that follow one router's choice

    std::vector<Stack> open_stacks(const Job&);
    std::optional<size_t> stack_of(const ggml::Tensor& node) const;
    std::vector<Layer> find_layers(const ggml::Graph&) const;
    ggml::Status compute_layer(const Layer&, const ggml::NodeRunner&);

    Layout layout_;
    std::map<std::string, std::unique_ptr<File>> files_;
    std::map<std::string, size_t, std::less<>> stack_by_name_;
    std::vector<Stack> stacks_;
    ExpertCache cache_;
    ExpertMatmul matmul_;
    std::mutex mutex_;  // a draft context has a backend of its own
};

}  // namespace tightfit
