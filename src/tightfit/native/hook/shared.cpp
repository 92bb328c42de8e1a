#include "shared.h"

#include <cstring>
#include <utility>

namespace tightfit {

using ggml::Tensor;

ggml::Status SharedExpert::compute_early(const Tensor& input, Tensor** next, Tensor** end,
                                         const ggml::NodeRunner& run) {
    const Tensor* source = input.view_src ? input.view_src : &input;
    for (; next != end; ++next) {
        const Tensor& node = **next;
        if (!layout_.computes(node, layout_.mul_mat) || node.src[1] != source) continue;
        if (node.src[0]->op != 0 || node.view_src) continue;  // only weights are there already
        early_.push_back(
            {next, node,
             std::vector<float>(node.nb[3] * static_cast<size_t>(node.ne[3]) / sizeof(float))});
    }
    std::vector<Tensor*> nodes;
    for (Early& early : early_) {
        early.node.data = early.result.data();
        nodes.push_back(&early.node);
    }
    return operators_.compute(nodes.data(), nodes.data() + nodes.size(), run);
}

ggml::Status SharedExpert::compute_rest(Tensor** next, Tensor** end, const ggml::NodeRunner& run) {
    for (const Early& early : std::exchange(early_, {})) {
        const ggml::Status status = operators_.compute(next, early.place, run);
        if (status != ggml::kSuccess) return status;
        std::memcpy((*early.place)->data, early.result.data(), early.result.size() * sizeof(float));
        next = early.place + 1;
    }
    return operators_.compute(next, end, run);
}

}  // namespace tightfit
