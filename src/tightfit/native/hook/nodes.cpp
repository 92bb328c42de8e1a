#include "nodes.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "operators/attention.h"
#include "operators/delta_net.h"

namespace tightfit {
namespace {

using ggml::Tensor;
using operators::Rows;

constexpr int32_t kEightBits = 30;  // a precision; the larger, the coarser

// Whether every input and parameter from these on is unset.
bool has_only(const Tensor& node, size_t inputs, size_t parameters) {
    return std::all_of(node.src + inputs, std::end(node.src), [](Tensor* each) { return !each; }) &&
           std::all_of(node.op_params + parameters, std::end(node.op_params),
                       [](int32_t each) { return each == 0; });
}

float float_parameter(const Tensor& node, int index) {
    float value;
    std::memcpy(&value, &node.op_params[index], sizeof value);
    return value;
}

// A dimension of one serves all streams.
Rows rows_of(const Tensor& tensor, int row, int head) {
    return {tensor.address(0), tensor.nb[row], tensor.nb[head],
            tensor.ne[3] > 1 ? tensor.nb[3] : 0};
}

}  // namespace

bool has_float_rows(const Tensor& tensor) {
    return tensor.type == ggml::kF32 && tensor.nb[0] == sizeof(float);
}

bool is_contiguous(const Tensor& tensor, int type) {
    size_t stride = 4;
    for (int i = 0; i < 4; stride *= tensor.size(i++)) {
        if (tensor.ne[i] != 1 && tensor.nb[i] != stride) return false;
    }
    return tensor.type == type;
}

bool is_plain_matmul(const Tensor& node, size_t inputs) {
    const Tensor& weights = *node.src[0];
    // The parameters are the sums' precision, a hint, and the least precision of each input.
    const int32_t* parameters = node.op_params;
    const bool may_quantize = parameters[3] == 0 || parameters[3] >= kEightBits;
    return has_only(node, inputs, 4) && !parameters[1] && !parameters[2] && may_quantize &&
           weights.op == 0 && !weights.view_src && !weights.extra && weights.ne[3] == 1 &&
           has_float_rows(*node.src[1]) && has_float_rows(node);
}

bool share_input(const Tensor& first, const Tensor& second) {
    return first.op == second.op && first.src[1] == second.src[1] &&
           first.src[2] == second.src[2] && first.src[0]->type == second.src[0]->type &&
           std::equal(first.op_params, std::end(first.op_params), second.op_params);
}

std::optional<operators::AttentionInputs> read_attention(const Tensor& node, bool has_cells) {
    const Tensor &queries = *node.src[0], &keys = *node.src[1], &values = *node.src[2];
    const Tensor *mask = node.src[3], *sinks = node.src[4], *cells = node.src[5];
    auto suits_streams = [&](const Tensor& each) {
        return each.ne[3] == 1 || each.ne[3] == queries.ne[3];
    };
    // The parameters are the scale, ALiBi's slope, the cap, a precision and a hint for GPUs.
    if (!has_only(node, has_cells ? 6 : 5, 5) || float_parameter(node, 1) != 0 ||
        !has_float_rows(queries) || !is_contiguous(node, ggml::kF32) ||
        keys.ne[0] != queries.ne[0] || !std::equal(keys.ne + 1, keys.ne + 4, values.ne + 1) ||
        keys.nb[0] > keys.nb[1] || values.nb[0] > values.nb[1] || !suits_streams(keys) ||
        (mask && (mask->type != ggml::kF16 || mask->ne[2] != 1 || !suits_streams(*mask))) ||
        (sinks && !is_contiguous(*sinks, ggml::kF32)) ||
        (cells && !(mask && is_contiguous(*cells, ggml::kI32))))
        return {};
    const operators::AttentionInputs inputs{
        queries.size(3),
        queries.size(1),
        queries.size(2),
        keys.size(2),
        cells ? cells->size(0) : keys.size(1),
        keys.size(0),
        values.size(0),
        static_cast<operators::Type>(keys.type),
        static_cast<operators::Type>(values.type),
        rows_of(queries, 1, 2),
        rows_of(keys, 1, 2),
        rows_of(values, 1, 2),
        mask ? rows_of(*mask, 1, 2) : Rows{},
        cells ? static_cast<const int32_t*>(cells->data) : nullptr,
        sinks ? static_cast<const float*>(sinks->data) : nullptr,
        float_parameter(node, 0),
        float_parameter(node, 2),
        static_cast<float*>(node.data)};
    // A single query for each KV head has nothing to share, and the engine is as fast there.
    const bool is_faster = inputs.tokens * inputs.group() > 1;
    return is_faster && operators::Attention::supports(inputs) ? std::optional(inputs)
                                                               : std::nullopt;
}

std::optional<operators::DeltaInputs> read_delta_net(const Tensor& node) {
    const Tensor &queries = *node.src[0], &keys = *node.src[1], &values = *node.src[2];
    const Tensor &gates = *node.src[3], &betas = *node.src[4], &state = *node.src[5];
    auto is_plain = [&](const Tensor* each) {
        return each->type == ggml::kF32 && each->ne[3] == values.ne[3] &&
               (each->ne[0] == 1 || each->nb[0] == sizeof(float));
    };
    // Some models have a gate for each of a head's numbers.
    if (!has_only(node, 6, 1) || node.op_params[0] < 1 ||
        !std::all_of(node.src, node.src + 6, is_plain) || gates.ne[0] != 1 ||
        keys.ne[0] != values.ne[0] || !is_contiguous(state, ggml::kF32))
        return {};
    auto* output = static_cast<float*>(node.data);
    const size_t outputs = values.size(0) * values.size(1) * values.size(2) * values.size(3);
    const operators::DeltaInputs inputs{
        values.size(3),
        values.size(2),
        values.size(1),
        queries.size(1),
        keys.size(1),
        values.size(0),
        rows_of(queries, 2, 1),
        rows_of(keys, 2, 1),
        rows_of(values, 2, 1),
        rows_of(gates, 2, 1),
        rows_of(betas, 2, 1),
        static_cast<const float*>(state.data),
        output,
        output + outputs,
        static_cast<size_t>(node.op_params[0]),
        values.size(0) * values.size(0) * values.size(1) * values.size(3)};
    return operators::DeltaNet::supports(inputs) ? std::optional(inputs) : std::nullopt;
}

}  // namespace tightfit
