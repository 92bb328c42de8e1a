#include "engine_experts.h"

#include <cstring>

namespace tightfit {
namespace {

using ggml::Tensor;

size_t width(const Tensor& tensor) { return static_cast<size_t>(tensor.ne[0]); }

// A copy of `model` with another contiguous shape, for 4-byte elements.
Tensor reshaped(const Tensor& model, void* data, size_t ne0, size_t ne1, size_t ne2) {
    Tensor tensor = model;
    const size_t shape[] = {ne0, ne1, ne2, 1};
    size_t stride = 4;
    for (int i = 0; i < 4; ++i) {
        tensor.ne[i] = static_cast<int64_t>(shape[i]);
        tensor.nb[i] = stride;
        stride *= shape[i];
    }
    tensor.view_src = nullptr;
    tensor.view_offset = 0;
    tensor.data = data;
    return tensor;
}

}  // namespace

ggml::Status EngineExperts::compute(const std::vector<Product>& products,
                                    const ggml::NodeRunner& run) {
    size_t floats = 0;
    for (const Product& product : products) {
        const size_t rows = product.rows->size();
        floats += rows * (width(*product.node) + width(*product.node->src[1]));
        if (zero_ids_.size() < rows) zero_ids_.resize(rows);
    }
    if (staging_.size() < floats) staging_.resize(floats);
    nodes_.resize(products.size());
    node_list_.clear();

    float* spare = staging_.data();
    for (size_t i = 0; i < products.size(); ++i) {
        const Tensor& node = *products[i].node;
        const Tensor& input = *node.src[1];
        const std::vector<Row>& rows = *products[i].rows;
        if (rows.size() == 1) {  // as always in decoding: compute in place
            describe(nodes_[i], products[i], address(input, rows[0]), address(node, rows[0]));
        } else {
            describe(nodes_[i], products[i], spare, spare + rows.size() * width(input));
            for (Row row : rows) {
                std::memcpy(spare, address(input, row), width(input) * sizeof(float));
                spare += width(input);
            }
            spare += rows.size() * width(node);
        }
        node_list_.push_back(&nodes_[i].result);
    }

    const ggml::Status status = run(node_list_.data(), node_list_.size());

    for (size_t i = 0; i < products.size(); ++i) {
        if (products[i].rows->size() == 1) continue;
        const Tensor& node = *products[i].node;
        const auto* result = static_cast<const float*>(nodes_[i].result.data);
        for (Row row : *products[i].rows) {
            std::memcpy(address(node, row), result, width(node) * sizeof(float));
            result += width(node);
        }
    }
    return status;
}

void EngineExperts::describe(Node& part, const Product& product, void* input, void* result) {
    const Tensor& node = *product.node;
    const size_t rows = product.rows->size();
    part.weights = *node.src[0];
    part.weights.ne[2] = 1;
    part.weights.nb[3] = part.weights.nb[2];
    part.weights.data = const_cast<std::byte*>(product.weights);
    part.input = reshaped(*node.src[1], input, width(*node.src[1]), 1, rows);
    part.ids = reshaped(*node.src[2], zero_ids_.data(), 1, rows, 1);
    part.result = reshaped(node, result, width(node), 1, rows);
    part.result.src[0] = &part.weights;
    part.result.src[1] = &part.input;
    part.result.src[2] = &part.ids;
}

}  // namespace tightfit
