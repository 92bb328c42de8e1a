#include "recurrent.h"

#include <algorithm>
#include <iterator>

#include "nodes.h"

namespace tightfit {
namespace {

using ggml::Tensor;

const Tensor* owner_of(const Tensor* tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

size_t elements_in(const Tensor& tensor) {
    return tensor.size(0) * tensor.size(1) * tensor.size(2) * tensor.size(3);
}

bool holds_states(const Tensor& tensor, size_t state_size) {
    return has_float_rows(tensor) && tensor.size(0) == state_size;
}

}  // namespace

std::optional<InPlace> find_in_place(Tensor** begin, Tensor** step, Tensor** end,
                                     const Layout& layout) {
    operators::DeltaInputs inputs = *read_delta_net(**step);
    // With several streams, one may write the state that another has yet to read.
    if (inputs.streams != 1) return {};
    const size_t size = inputs.state_stride, written = std::min(inputs.tokens, inputs.states_kept);
    auto does_work = [&](const Tensor* node) {
        return node->op != layout.view && node->op != layout.reshape && elements_in(*node) > 0;
    };

    const Tensor* fetched = owner_of((*step)->src[5]);
    const auto found =
        std::find(std::reverse_iterator(step), std::reverse_iterator(begin), fetched);
    Tensor** const store = std::find_if(step + 1, end, does_work);
    if (found.base() == begin || store == end || !layout.computes(*fetched, layout.get_rows) ||
        !layout.computes(**store, layout.copy))
        return {};
    Tensor** const fetch = found.base() - 1;

    const Tensor &rows = *fetched->src[0], &index = *fetched->src[1];
    const Tensor &result = *(*store)->src[0], &slots = *(*store)->src[1];
    const Tensor* cache = owner_of(&rows);
    const bool index_is_known = owner_of(&index)->op == 0;
    if (!index_is_known || elements_in(index) != 1 || !holds_states(rows, size) ||
        owner_of(&result) != *step || result.data != inputs.new_states ||
        !is_contiguous(result, ggml::kF32) || elements_in(result) != size * written ||
        owner_of(&slots) != cache || !holds_states(slots, size) || slots.size(2) != written)
        return {};

    auto needs_copy = [&](const Tensor* input) {
        if (!input) return false;
        const Tensor* owner = owner_of(input);
        return owner == fetched || owner == cache || input == *step ||
               (owner == *step && input->data >= result.data);
    };
    for (Tensor** node = fetch + 1; node != end; ++node) {
        if (node == step || node == store || !does_work(*node)) continue;
        if (node > step && (*node)->op == layout.delta_net) break;  // the next layer
        if (std::any_of((*node)->src, std::end((*node)->src), needs_copy)) return {};
    }

    const auto row = static_cast<size_t>(*static_cast<const int32_t*>(index.data));
    if (row >= rows.size(1)) return {};
    inputs.state = reinterpret_cast<const float*>(rows.address(row));
    inputs.new_states = static_cast<float*>(slots.data);
    inputs.state_stride = slots.nb[2] / sizeof(float);
    // A thread may overwrite the rows that it has read, but not those of another.
    const bool is_aligned =
        (inputs.new_states - inputs.state) % static_cast<ptrdiff_t>(size) == 0 &&
        inputs.state_stride % size == 0;
    return is_aligned ? std::optional(InPlace{fetch, store, inputs}) : std::nullopt;
}

}  // namespace tightfit
