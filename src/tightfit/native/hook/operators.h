// Has the engine's threads run our operators, by putting custom nodes in place of the engine's own.
//
// One thread at a time may call it. The engine's graph is never changed, only its list of nodes.
#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <optional>
#include <vector>

#include "cache/counters.h"
#include "nodes.h"
#include "operators/attention.h"
#include "operators/delta_net.h"
#include "operators/matmul.h"
#include "proof.h"
#include "routing.h"

namespace tightfit {

class Operators {
public:
    // What has been compared with this engine's results. All else is left to the engine.
    struct Trust {
        bool kinds[kOperatorKinds];
        bool cell_lists;
    };

    Operators(const ggml::Api& api, const Layout& layout, Counters& counters)
        : api_(api), layout_(layout), counters_(counters) {}

    // Until this is called, every node goes to the engine. `custom` is any custom node of the
    // engine's making whose function is run_node().
    void enable(const operators::Kernels&, const ggml::Tensor& custom,
                const ggml::CpuTraits* (*traits)(int type));
    static void run_node(ggml::Tensor* node, int thread, int threads, void*);

    // Computes the nodes from `next` to `end`.
    ggml::Status compute(ggml::Tensor** next, ggml::Tensor** end, const ggml::NodeRunner&);

    // For MUL_MAT_ID nodes that share their input, and whose experts come a few at a time. Returns
    // whether compute_experts() is to be used for them. No other node may be computed meanwhile.
    bool begin_experts(ggml::Tensor** nodes, size_t count);
    ggml::Status compute_experts(const std::vector<Product>&, const ggml::NodeRunner&);

    Trust trust{};

private:
    // A custom node. Its first thread sets the operator up, once the node's inputs exist.
    struct Node {
        ggml::Tensor tensor;  // first, so that the engine's pointer to it is one to the Node
        Operators* owner;
        OperatorKind kind;
        ggml::Tensor** originals;
        size_t count;                  // 0 if the operator is set up already
        operators::Operator* planned;  // null if that failed
        std::atomic<bool> ready;
        operators::DeltaInputs delta;  // of a delta net
    };

    struct Workers {
        explicit Workers(const operators::Kernels& kernels)
            : matmul(kernels), attention(kernels), delta_net(kernels) {}

        operators::Matmul matmul;
        operators::Attention attention;
        operators::DeltaNet delta_net;
    };

    std::optional<OperatorKind> kind_of(const ggml::Tensor&) const;
    bool takes(OperatorKind, const ggml::Tensor&) const;
    bool takes_weights(const ggml::Tensor& weights, bool is_prompt) const;
    Node& add_node(OperatorKind, ggml::Tensor** originals, size_t count);
    size_t add_delta_net(ggml::Tensor** begin, ggml::Tensor** step, ggml::Tensor** end);
    ggml::Status run(const ggml::NodeRunner&);

    operators::Operator& set_up(const Node&);
    void begin_matmul(const ggml::Tensor& node);
    void add_matrix(const ggml::Tensor& node);
    void add_expert(const Product&);

    const ggml::Api& api_;
    const Layout& layout_;
    Counters& counters_;
    std::optional<Workers> workers_;
    ggml::Tensor custom_{};
    const ggml::CpuTraits* (*traits_)(int) = nullptr;

    // Kept between calls, so that decoding allocates nothing here.
    std::deque<Node> nodes_;
    size_t nodes_used_ = 0;
    std::vector<ggml::Tensor*> list_;
    std::exception_ptr failure_;
};

}  // namespace tightfit
