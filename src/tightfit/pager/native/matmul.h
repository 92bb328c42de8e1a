// Computes a MUL_MAT_ID node a few experts at a time, from weights that may lie anywhere.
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

// One expert's share of a node.
struct Product {
    const ggml::Tensor* node;
    const std::byte* weights;
    const std::vector<Row>* rows;
};

class ExpertMatmul {
public:
    static bool supports(const ggml::Tensor& node);
    static void clear(const ggml::Tensor& node, const std::vector<Row>& rows);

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
