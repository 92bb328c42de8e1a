#include "operators.h"

#include <algorithm>
#include <utility>

#include "recurrent.h"

namespace tightfit {
namespace {

using ggml::Tensor;
using operators::Type;

// With more inputs than this, the engine's own tiles can beat a loop over its dot product.
constexpr size_t kMostForeignInputs = 3;

size_t rows_in(const Tensor& tensor) { return tensor.size(1) * tensor.size(2) * tensor.size(3); }

float* row_at(const Tensor& tensor, size_t index) {
    const size_t plane = index / tensor.size(1);
    return reinterpret_cast<float*>(
        tensor.address(index % tensor.size(1), plane % tensor.size(2), plane / tensor.size(2)));
}

}  // namespace

void Operators::enable(const operators::Kernels& kernels, const Tensor& custom,
                       const ggml::CpuTraits* (*traits)(int)) {
    workers_.emplace(kernels);
    custom_ = custom;
    custom_.flags |= layout_.compute_flag;
    traits_ = traits;
}

ggml::Status Operators::compute(Tensor** next, Tensor** end, const ggml::NodeRunner& engine) {
    if (!workers_) return engine(next, static_cast<size_t>(end - next));
    list_.clear();
    nodes_used_ = 0;
    Tensor** const begin = next;
    for (size_t count; next != end; next += count) {
        count = 1;
        const std::optional<OperatorKind> kind = kind_of(**next);
        if (!kind || !takes(*kind, **next)) {
            if (kind) ++counters_.nodes_left[*kind];
            list_.push_back(*next);
            continue;
        }
        if (*kind == kDeltaNodes) {
            count = add_delta_net(begin, next, end);
            continue;
        }
        const bool joins = *kind == kExpertNodes || *kind == kMatrixNodes;
        while (joins && next + count != end && kind_of(*next[count]) == kind &&
               share_input(**next, *next[count]) && takes(*kind, *next[count]))
            ++count;
        counters_.nodes_taken[*kind] += count;
        add_node(*kind, next, count);
    }
    return run(engine);
}

bool Operators::begin_experts(Tensor** nodes, size_t count) {
    if (!workers_ || rows_in(**nodes) == 0) return false;
    const bool is_ours = takes(kExpertNodes, **nodes);
    (is_ours ? counters_.nodes_taken : counters_.nodes_left)[kExpertNodes] += count;
    if (is_ours) begin_matmul(**nodes);
    return is_ours;
}

ggml::Status Operators::compute_experts(const std::vector<Product>& products,
                                        const ggml::NodeRunner& engine) {
    workers_->matmul.clear_matrices();
    for (const Product& product : products) add_expert(product);
    nodes_used_ = 0;
    list_.clear();
    add_node(kExpertNodes, nullptr, 0);
    return run(engine);
}

// Choosing.

std::optional<OperatorKind> Operators::kind_of(const Tensor& node) const {
    if (rows_in(node) == 0) return {};
    if (layout_.computes(node, layout_.mul_mat)) return kMatrixNodes;
    if (layout_.computes(node, layout_.mul_mat_id)) return kExpertNodes;
    if (layout_.computes(node, layout_.flash_attention)) return kAttentionNodes;
    if (layout_.computes(node, layout_.delta_net)) return kDeltaNodes;
    return {};
}

bool Operators::takes(OperatorKind kind, const Tensor& node) const {
    if (!trust.kinds[kind]) return false;
    if (kind == kAttentionNodes) return read_attention(node, trust.cell_lists).has_value();
    if (kind == kDeltaNodes) return read_delta_net(node).has_value();
    const Tensor& weights = *node.src[0];
    if (kind == kExpertNodes) {
        return is_plain_matmul(node, 3) && has_plain_rows(node) &&
               takes_weights(weights, node.size(2) >= kPromptTokens);
    }
    return is_plain_matmul(node, 2) && weights.ne[2] == 1 &&
           takes_weights(weights, rows_in(node) > kMostForeignInputs);
}

bool Operators::takes_weights(const Tensor& weights, bool is_prompt) const {
    if (workers_->matmul.has_kernel(static_cast<Type>(weights.type), weights.size(0))) return true;
    const ggml::CpuTraits& traits = *traits_(weights.type);
    return !is_prompt && traits.vec_dot && traits_(traits.vec_dot_type)->from_float;
}

// Running.

Operators::Node& Operators::add_node(OperatorKind kind, Tensor** originals, size_t count) {
    if (nodes_used_ == nodes_.size()) nodes_.emplace_back().tensor = custom_;
    Node& node = nodes_[nodes_used_++];
    node.owner = this;
    node.kind = kind;
    node.originals = originals;
    node.count = count;
    node.ready.store(false, std::memory_order_relaxed);
    list_.push_back(&node.tensor);
    return node;
}

// Returns how many nodes from `step` on it stands for.
size_t Operators::add_delta_net(Tensor** begin, Tensor** step, Tensor** end) {
    const std::optional<InPlace> in_place = find_in_place(begin, step, end, layout_);
    add_node(kDeltaNodes, step, 1).delta = in_place ? in_place->inputs : *read_delta_net(**step);
    counters_.nodes_taken[kDeltaNodes] += in_place ? 3 : 1;
    if (!in_place) return 1;
    list_.erase(std::find(list_.rbegin(), list_.rend(), *in_place->fetch).base() - 1);
    return static_cast<size_t>(in_place->store + 1 - step);
}

ggml::Status Operators::run(const ggml::NodeRunner& engine) {
    const ggml::Status status = engine(list_.data(), list_.size());
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    return status;
}

void Operators::run_node(Tensor* tensor, int thread, int threads, void*) {
    Node& node = *reinterpret_cast<Node*>(tensor);
    if (thread == 0) {
        node.planned = nullptr;
        try {
            operators::Operator& chosen = node.owner->set_up(node);
            chosen.plan(static_cast<size_t>(threads));
            node.planned = &chosen;
        } catch (const std::exception&) {  // which must not unwind the engine's threads
            node.owner->failure_ = std::current_exception();
        }
        node.ready.store(true, std::memory_order_release);
    }
    operators::spin_until([&] { return node.ready.load(std::memory_order_acquire); });
    if (node.planned) node.planned->run(static_cast<size_t>(thread));
}

// Setting up.

operators::Operator& Operators::set_up(const Node& node) {
    if (node.count == 0) return workers_->matmul;
    const Tensor& first = **node.originals;
    if (node.kind == kAttentionNodes) {
        workers_->attention.begin(*read_attention(first, trust.cell_lists));
        return workers_->attention;
    }
    if (node.kind == kDeltaNodes) {
        workers_->delta_net.begin(node.delta);
        return workers_->delta_net;
    }
    begin_matmul(first);
    if (node.kind == kMatrixNodes) {
        for (size_t i = 0; i < node.count; ++i) add_matrix(*node.originals[i]);
        return workers_->matmul;
    }
    const Routing routing(*first.src[2], static_cast<int>(first.src[0]->ne[2]));
    for (size_t i = 0; i < node.count; ++i) {
        const Tensor& each = *node.originals[i];
        for (size_t expert = 0; expert < routing.rows_of_expert.size(); ++expert) {
            const std::vector<Row>& rows = routing.rows_of_expert[expert];
            if (!rows.empty()) add_expert({&each, each.src[0]->address(0, expert), &rows});
        }
        clear_rows(each, routing.unrouted);
    }
    return workers_->matmul;
}

void Operators::begin_matmul(const Tensor& node) {
    const Tensor &weights = *node.src[0], &input = *node.src[1];
    const ggml::CpuTraits& traits = *traits_(weights.type);
    workers_->matmul.begin(static_cast<Type>(weights.type), weights.size(0),
                           {traits_(traits.vec_dot_type)->from_float, traits.vec_dot,
                            api_.row_size(traits.vec_dot_type, weights.ne[0])});
    for (size_t row = 0; row < rows_in(input); ++row)
        workers_->matmul.add_input(row_at(input, row));
}

void Operators::add_matrix(const Tensor& node) {
    const Tensor& weights = *node.src[0];
    workers_->matmul.add_matrix(weights.address(0), weights.size(1), weights.nb[1]);
    for (size_t row = 0; row < rows_in(node); ++row)
        workers_->matmul.add_product(row, row_at(node, row));
}

void Operators::add_expert(const Product& product) {
    const Tensor& node = *product.node;
    const size_t per_token = node.src[1]->size(1);
    workers_->matmul.add_matrix(product.weights, node.src[0]->size(1), node.src[0]->nb[1]);
    for (Row row : *product.rows)
        workers_->matmul.add_product(row.token * per_token + row.choice % per_token,
                                     address(node, row));
}

}  // namespace tightfit
