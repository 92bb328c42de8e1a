#include "checks.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <tuple>

#include "process.h"

namespace tightfit {
namespace {

using ggml::Context;
using ggml::Tensor;
using operators::Type;

// The engine rounds its inputs to 8 bits in other blocks than we do, which alone makes about 1%.
constexpr double kTolerance = 0.03;
constexpr size_t kMemory = size_t{4} << 20;
constexpr int kAllThreads = -1;
// F16 and Q4_1 have no kernel, and so check the use of the engine's dot products.
constexpr Type kQ4_1{3};
constexpr Type kWeightTypes[] = {
    Type::kF32,  Type::kF16,  Type::kQ4_0, kQ4_1,       Type::kQ5_0,   Type::kQ8_0,   Type::kQ2_K,
    Type::kQ3_K, Type::kQ4_K, Type::kQ5_K, Type::kQ6_K, Type::kIQ4_NL, Type::kIQ4_XS, Type::kMXFP4};

// The engine's functions that only the checks call.
struct Builders {
    explicit Builders(ggml::FindSymbol find) {
#define RESOLVE(name) ggml::resolve(name, find, "ggml_" #name)
        RESOLVE(new_tensor_4d);
        RESOLVE(quantize_chunk);
        RESOLVE(mul_mat);
        RESOLVE(flash_attn_ext);
        RESOLVE(flash_attn_ext_add_sinks);
        RESOLVE(custom_4d);
        RESOLVE(get_rows);
        RESOLVE(reshape_4d);
        RESOLVE(view_3d);
        RESOLVE(cpy);
#undef RESOLVE
        flash_attn_ext_rows =
            reinterpret_cast<decltype(flash_attn_ext_rows)>(find("ggml_flash_attn_ext_rows"));
        gated_delta_net = reinterpret_cast<decltype(gated_delta_net)>(find("ggml_gated_delta_net"));
    }

    Tensor* (*new_tensor_4d)(Context*, int type, int64_t, int64_t, int64_t, int64_t);
    size_t (*quantize_chunk)(int type, const float*, void*, int64_t start, int64_t rows,
                             int64_t columns, const float* importance);
    Tensor* (*mul_mat)(Context*, Tensor*, Tensor*);
    Tensor* (*flash_attn_ext)(Context*, Tensor*, Tensor*, Tensor*, Tensor* mask, float scale,
                              float slope, float cap);
    void (*flash_attn_ext_add_sinks)(Tensor*, Tensor*);
    Tensor* (*custom_4d)(Context*, int type, int64_t, int64_t, int64_t, int64_t, Tensor** inputs,
                         int count, ggml::CustomOp, int threads, void*);
    Tensor* (*get_rows)(Context*, Tensor*, Tensor* indices);
    Tensor* (*reshape_4d)(Context*, Tensor*, int64_t, int64_t, int64_t, int64_t);
    Tensor* (*view_3d)(Context*, Tensor*, int64_t, int64_t, int64_t, size_t, size_t, size_t offset);
    Tensor* (*cpy)(Context*, Tensor* from, Tensor* to);
    // Only some builds have these.
    Tensor* (*flash_attn_ext_rows)(Context*, Tensor*, Tensor*, Tensor*, Tensor* mask, Tensor* cells,
                                   float scale, float slope, float cap);
    Tensor* (*gated_delta_net)(Context*, Tensor*, Tensor*, Tensor*, Tensor* gates, Tensor* betas,
                               Tensor* state, int64_t states_kept);
};

class Checks {
public:
    Checks(Operators& operators, const ggml::Api& api, ggml::FindSymbol find, const Layout& layout)
        : operators_(operators),
          api_(api),
          build_(find),
          layout_(layout),
          context_(api.init({kMemory, nullptr, false}), api.free),
          backend_(api.backend_dev_init(layout.cpu, nullptr), api.backend_free),
          engine_{layout.compute_graph.in(backend_.get()), backend_.get(),
                  api.new_graph(context_.get())} {}

    void* engine_code() const { return reinterpret_cast<void*>(engine_.compute); }

    Tensor* custom_node() {
        return build_.custom_4d(context_.get(), ggml::kF32, 1, 1, 1, 1, nullptr, 0,
                                Operators::run_node, kAllThreads, nullptr);
    }

    // One input and several take different kernels.
    bool matrices() {
        return std::all_of(std::begin(kWeightTypes), std::end(kWeightTypes), [&](Type type) {
            Tensor* weights = noise(type, 512, 35);
            auto node = [&](int tokens) {
                return build_.mul_mat(context_.get(), weights, noise(Type::kF32, 512, tokens));
            };
            return agrees(node(1)) && agrees(node(7));
        });
    }

    bool experts() {
        constexpr int choices = 2, tokens = 5;
        constexpr int32_t routed[choices * tokens] = {2, 0, 0, 2, 2, 3, 2, 0, 1, 2};
        Tensor* ids = api_.new_tensor_3d(context_.get(), ggml::kI32, choices, tokens, 1);
        std::memcpy(ids->data, routed, sizeof routed);
        Tensor* weights = noise(Type::kQ4_K, 256, 20, 4);
        auto node = [&](int rows) {
            return api_.mul_mat_id(context_.get(), weights, noise(Type::kF32, 256, rows, tokens),
                                   ids);
        };
        return agrees(node(1)) && agrees(node(choices));
    }

    bool attention() {
        for (const auto& [type, tokens, cap] :
             {std::tuple(Type::kF16, 1, 0.0f), {Type::kQ8_0, 4, 2.0f}, {Type::kQ4_0, 11, 0.0f}}) {
            Tensor* node =
                build_.flash_attn_ext(context_.get(), noise(Type::kF32, kWidth, tokens, 6),
                                      noise(type, kWidth, kDepth, 2),
                                      noise(type, kWidth, kDepth, 2), causal_mask(), 0.25f, 0, cap);
            build_.flash_attn_ext_add_sinks(node, noise(Type::kF32, 6, 1, 1, 1, 4));
            if (!agrees(node)) return false;
        }
        return true;
    }

    bool has_cell_lists() const { return build_.flash_attn_ext_rows; }

    bool cell_lists() {
        Tensor* cells = api_.new_tensor_3d(context_.get(), ggml::kI32, kDepth, 1, 1);
        for (int i = 0; i < kDepth; ++i) static_cast<int32_t*>(cells->data)[i] = i * 7 % 100;
        return agrees(build_.flash_attn_ext_rows(
            context_.get(), noise(Type::kF32, kWidth, 2, 4), noise(Type::kQ8_0, kWidth, 100, 2),
            noise(Type::kQ8_0, kWidth, 100, 2), causal_mask(), cells, 0.25f, 0, 0));
    }

    // Earlier builds take the state in other shapes, and abort on ours. A single number suits all.
    bool has_delta_net() {
        if (!build_.gated_delta_net) return false;
        Tensor* one = noise(Type::kF32, 1, 1);
        return build_.gated_delta_net(context_.get(), one, one, one, one, one, one, 3)
                   ->op_params[0] == 3;
    }

    bool delta_net() {
        for (int states_kept : {1, 2}) {
            Tensor* states = noise(Type::kF32, kWidth, kWidth, kHeads, 2);
            if (!agrees(delta_step(states, states_kept)) || !in_place(states_kept)) return false;
        }
        return true;
    }

private:
    static constexpr int kWidth = 32, kDepth = 320, kMaskRows = 64, kHeads = 4, kSteps = 3;

    Tensor* delta_step(Tensor* states, int states_kept) {
        auto rows = [&](int width, int count, float spread) {
            return noise(Type::kF32, width, count, kSteps, static_cast<int>(states->ne[3]), spread);
        };
        return build_.gated_delta_net(context_.get(), rows(kWidth, 2, 4), rows(kWidth, 2, 0.125f),
                                      rows(kWidth, kHeads, 1), rows(1, kHeads, 0.3f),
                                      rows(1, kHeads, 1), states, states_kept);
    }

    // A step from the cache's slot 3 to its slot 1, and to slot 3 again if two states are kept.
    bool in_place(int states_kept) {
        constexpr int size = kWidth * kWidth * kHeads;
        constexpr size_t bytes = size * sizeof(float);
        Context* context = context_.get();
        Tensor* cache = noise(Type::kF32, size, 4);
        Tensor* index = api_.new_tensor_3d(context, ggml::kI32, 1, 1, 1);
        *static_cast<int32_t*>(index->data) = 3;
        Tensor* fetched = build_.get_rows(context, cache, index);
        Tensor* step =
            delta_step(build_.reshape_4d(context, fetched, kWidth, kWidth, kHeads, 1), states_kept);
        auto states = [&](Tensor* tensor, size_t stride, size_t offset) {
            return build_.view_3d(context, tensor, size, 1, states_kept, bytes, stride, offset);
        };
        ggml::Graph* graph = engine_.graph;
        const int first = graph->node_count;
        api_.build_forward_expand(graph,
                                  build_.cpy(context, states(step, bytes, kSteps * step->nb[1]),
                                             states(cache, 2 * bytes, bytes)));
        return agrees(graph->nodes + first, graph->nodes + graph->node_count, *cache);
    }

    Tensor* tensor_of(const std::vector<float>& values, Type type, int ne0, int ne1, int ne2,
                      int ne3) {
        const int number = static_cast<int>(type);
        Tensor* tensor = build_.new_tensor_4d(context_.get(), number, ne0, ne1, ne2, ne3);
        build_.quantize_chunk(number, values.data(), tensor->data, 0, ne1 * ne2 * ne3, ne0,
                              nullptr);
        return tensor;
    }

    Tensor* noise(Type type, int ne0, int ne1, int ne2 = 1, int ne3 = 1, float spread = 1) {
        std::vector<float> values(static_cast<size_t>(ne0 * ne1 * ne2 * ne3));
        for (float& value : values)
            value = spread * (static_cast<float>(random_() % 3465) / 1000 - 1.732f);
        return tensor_of(values, type, ne0, ne1, ne2, ne3);
    }

    Tensor* causal_mask() {
        std::vector<float> values(kDepth * kMaskRows);
        for (size_t i = 0; i < values.size(); ++i)
            values[i] = i % kDepth > 200 + 10 * (i / kDepth) ? -INFINITY : 0;
        return tensor_of(values, Type::kF16, kDepth, kMaskRows, 1, 1);
    }

    bool agrees(Tensor* node) {
        node->flags |= layout_.compute_flag;
        std::fill_n(static_cast<float*>(node->data), floats_in(*node), NAN);
        return agrees(&node, &node + 1, *node);
    }

    static size_t floats_in(const Tensor& tensor) {
        return tensor.nb[3] * tensor.size(3) / sizeof(float);
    }

    // Whether the engine and we leave the same in `written`, when both start from what it has now.
    bool agrees(Tensor** nodes, Tensor** end, const Tensor& written) {
        auto* result = static_cast<float*>(written.data);
        const size_t count = floats_in(written);
        std::vector<float> expected(result, result + count);
        if (engine_(nodes, static_cast<size_t>(end - nodes)) != ggml::kSuccess) return false;
        std::swap_ranges(expected.begin(), expected.end(), result);
        if (operators_.compute(nodes, end, engine_) != ggml::kSuccess) return false;
        double error = 0, size = 0;
        for (size_t i = 0; i < count; ++i) {
            error += std::pow(result[i] - expected[i], 2);
            size += std::pow(expected[i], 2);
        }
        return std::sqrt(error) < kTolerance * std::sqrt(size);
    }

    Operators& operators_;
    const ggml::Api& api_;
    const Builders build_;
    const Layout& layout_;
    const std::unique_ptr<Context, void (*)(Context*)> context_;
    const std::unique_ptr<ggml::Backend, void (*)(ggml::Backend*)> backend_;
    const ggml::NodeRunner engine_;
    std::minstd_rand random_;
};

}  // namespace

void enable_operators(Operators& operators, const operators::Kernels& kernels, const ggml::Api& api,
                      ggml::FindSymbol find, const Layout& layout, Counters& counters) {
    Checks checks(operators, api, find, layout);
    const char* const name = "ggml_get_type_traits_cpu";
    void* traits = find(name) ? find(name) : find_symbol_beside(checks.engine_code(), name);
    if (!traits) throw std::runtime_error(std::string("the engine does not export ") + name);
    operators.enable(kernels, *checks.custom_node(),
                     reinterpret_cast<const ggml::CpuTraits* (*)(int)>(traits));

    Operators::Trust& trust = operators.trust;
    trust = {{true, true, true, checks.has_delta_net()}, checks.has_cell_lists()};
    auto judge = [&](OperatorKind kind, bool agrees) {
        trust.kinds[kind] = agrees;
        counters.operators_off |= uint64_t{!agrees} << kind;
    };
    judge(kAttentionNodes, checks.attention() && (!trust.cell_lists || checks.cell_lists()));
    judge(kMatrixNodes, checks.matrices());
    judge(kExpertNodes,
          trust.kinds[kMatrixNodes] && checks.experts());  // they have the same kernels
    if (trust.kinds[kDeltaNodes]) judge(kDeltaNodes, checks.delta_net());
    for (auto* counts : {counters.nodes_taken, counters.nodes_left})
        std::fill_n(counts, kOperatorKinds, 0);
}

}  // namespace tightfit
