#include "proof.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "engine_experts.h"
#include "routing.h"

namespace tightfit {
namespace {

using ggml::Tensor;

constexpr size_t kObjectHeader = 32;  // ggml puts one before each tensor
constexpr size_t kDecoySlots = 64;
constexpr int kMostOps = 256;
constexpr int kInputs = 32, kOutputs = 5, kExperts = 4, kTokens = 3, kChoices = 2;
// Experts with three rows, two, one and none.
constexpr int32_t kRouted[kTokens * kChoices] = {3, 0, 0, 1, 3, 0};

void require(bool holds, const char* what) {
    if (!holds)
        throw std::runtime_error(std::string("this engine's ") + what + " is not as expected");
}

size_t called_slot;

template <size_t index>
void* report_call() {
    called_slot = index;
    return nullptr;
}

template <size_t... indices>
auto make_decoy(std::index_sequence<indices...>) {
    return std::array<void* (*)(), sizeof...(indices)>{report_call<indices>...};
}

// Hands a public function a decoy that consists of function pointers, and sees which it calls.
template <typename Owner, typename Result, typename... Parameters, typename... Arguments>
Slot<Owner, Result (*)(Owner*, Parameters...)> find_slot(Result (*dispatch)(Owner*, Parameters...),
                                                         const char* what, Arguments... arguments) {
    auto decoy = make_decoy(std::make_index_sequence<kDecoySlots>());
    called_slot = kDecoySlots;
    dispatch(reinterpret_cast<Owner*>(decoy.data()), arguments...);
    require(called_slot < kDecoySlots, what);
    return {called_slot};
}

Tensor* new_floats(const ggml::Api& api, ggml::Context* context, int ne0, int ne1, int ne2) {
    Tensor* tensor = api.new_tensor_3d(context, ggml::kF32, ne0, ne1, ne2);
    auto* values = static_cast<float*>(api.get_data(tensor));
    for (int i = 0; i < ne0 * ne1 * ne2; ++i) values[i] = static_cast<float>(i * 37 % 101) / 7 - 6;
    return tensor;
}

// Builds a small node through the public functions, and finds each field where ggml.h has it.
Tensor* prove_tensor(const ggml::Api& api, ggml::Context* context) {
    require(api.tensor_overhead() == sizeof(Tensor) + kObjectHeader, "tensor size");
    Tensor* weights = api.set_name(new_floats(api, context, kInputs, kOutputs, kExperts), "proof");
    Tensor* input = new_floats(api, context, kInputs, 1, kTokens);
    Tensor* ids = api.new_tensor_3d(context, ggml::kI32, kChoices, kTokens, 1);
    std::memcpy(api.get_data(ids), kRouted, sizeof kRouted);
    Tensor* node = api.mul_mat_id(context, weights, input, ids);

    const int64_t shape[] = {kInputs, kOutputs, kExperts, 1};
    const size_t row = kInputs * sizeof(float);
    const size_t strides[] = {sizeof(float), row, row * kOutputs, row * kOutputs * kExperts};
    require(weights->type == ggml::kF32 && ids->type == ggml::kI32 &&
                std::equal(shape, shape + 4, weights->ne) &&
                std::equal(strides, strides + 4, weights->nb) &&
                weights->data == api.get_data(weights) && !weights->view_src && !weights->extra &&
                std::strncmp(weights->name, "proof", sizeof weights->name) == 0 &&
                node->src[0] == weights && node->src[1] == input && node->src[2] == ids,
            "tensor layout");
    require(weights->op == 0 && node->op > 0 && node->op < 64 &&
                std::strcmp(api.op_name(node->op), "MUL_MAT_ID") == 0 &&
                std::strcmp(api.op_name(node->op - 1), "MUL_MAT") == 0,
            "numbering of operations");
    return node;
}

// The table of names has no count that we could ask for, so the search ends at a late entry.
int find_op(const ggml::Api& api, const char* name) {
    for (int op = 0; op < kMostOps && std::strcmp(api.op_name(op), "CROSS_ENTROPY_LOSS"); ++op) {
        if (std::strcmp(api.op_name(op), name) == 0) return op;
    }
    return -1;
}

// The node computed the pager's way must equal the engine's result to the bit.
void prove_arithmetic(const ggml::NodeRunner& run, Tensor* node) {
    const size_t size = sizeof(float) * kOutputs * kChoices * kTokens;
    require(run(&node, 1) == ggml::kSuccess, "CPU backend");
    const std::string expected(static_cast<const char*>(node->data), size);
    std::memset(node->data, 0, size);

    const Routing routing(*node->src[2], kExperts);
    const auto* weights = static_cast<const std::byte*>(node->src[0]->data);
    std::vector<Product> products;
    for (const std::vector<Row>& rows : routing.rows_of_expert) {
        if (!rows.empty()) products.push_back({node, weights, &rows});
        weights += node->src[0]->nb[2];
    }
    require(EngineExperts().compute(products, run) == ggml::kSuccess &&
                std::memcmp(node->data, expected.data(), size) == 0 &&
                expected != std::string(size, '\0'),
            "arithmetic on single experts");
}

}  // namespace

Layout prove_layout(const ggml::Api& api) {
    std::unique_ptr<ggml::Context, void (*)(ggml::Context*)> context(
        api.init({size_t{1} << 20, nullptr, false}), api.free);
    require(context != nullptr, "context");
    Tensor* node = prove_tensor(api, context.get());

    const int32_t flags_outside_graph = node->flags;
    ggml::Graph* graph = api.new_graph(context.get());
    api.build_forward_expand(graph, node);
    require(graph->node_count == 1 && graph->leaf_count == 3 &&
                graph->nodes == api.graph_nodes(graph) && graph->nodes[0] == node,
            "graph layout");

    const size_t none = 0;
    const Layout layout{
        api.backend_dev_by_name("CPU"),
        find_slot(api.backend_dev_init, "device interface", nullptr),
        find_slot(api.backend_graph_compute_async, "backend interface", graph),
        find_slot(api.backend_tensor_set_async, "backend interface", node, node->data, none,
                  sizeof(float)),
        find_slot(api.backend_dev_buffer_from_host_ptr, "device interface", nullptr, none, none),
        find_slot(api.backend_buffer_init_tensor, "buffer interface", node),
        find_slot(api.backend_buft_alloc_buffer, "buffer type interface", sizeof(float)),
        find_slot(api.backend_reg_get_proc_address, "registry interface", ""),
        node->op - 1,
        node->op,
        find_op(api, "FLASH_ATTN_EXT"),
        find_op(api, "GATED_DELTA_NET"),
        find_op(api, "GET_ROWS"),
        find_op(api, "CPY"),
        find_op(api, "VIEW"),
        find_op(api, "RESHAPE"),
        node->flags ^ flags_outside_graph};
    require(layout.cpu != nullptr, "CPU device");
    std::unique_ptr<ggml::Backend, void (*)(ggml::Backend*)> backend(
        api.backend_dev_init(layout.cpu, nullptr), api.backend_free);
    require(backend != nullptr, "CPU backend");
    prove_arithmetic({layout.compute_graph.in(backend.get()), backend.get(), graph}, node);
    return layout;
}

}  // namespace tightfit
