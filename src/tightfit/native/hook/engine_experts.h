// Computes a MUL_MAT_ID node with the engine's own kernels, from weights that may lie anywhere.
//
// Each expert becomes a MUL_MAT_ID node of its own, holding just the rows routed to it. The engine
// picks its kernel per expert, by that number of rows, so the result is the same to the bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ggml.h"
#include "routing.h"

namespace tightfit {

class EngineExperts {
public:
    ggml::Status compute(const std::vector<Product>&, const ggml::NodeRunner&);

private:
    struct Node {
        ggml::Tensor result, weights, input, ids;
    };

    void describe(Node&, const Product&, void* input, void* result);

    // Kept between calls, so that decoding allocates nothing here.
    std::vector<Node> nodes_;
    std::vector<ggml::Tensor*> node_list_;
    std::vector<float> staging_;
    std::vector<int32_t> zero_ids_;
};

}  // namespace tightfit
