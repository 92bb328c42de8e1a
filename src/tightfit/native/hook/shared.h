// Computes a layer's shared expert ahead of its turn, while the routed ones are being read.
//
// The engine may use a result's memory for something else until that turn comes, so the result
// waits here. That covers the products with the layer's input, which depend on nothing else.
#pragma once

#include <vector>

#include "operators.h"

namespace tightfit {

class SharedExpert {
public:
    SharedExpert(const Layout& layout, Operators& operators)
        : layout_(layout), operators_(operators) {}

    // Looks among the nodes from `next` to `end` for those that read `input`, and computes them.
    ggml::Status compute_early(const ggml::Tensor& input, ggml::Tensor** next, ggml::Tensor** end,
                               const ggml::NodeRunner&);

    // Computes the nodes from `next` to `end`, but for those whose results are here.
    ggml::Status compute_rest(ggml::Tensor** next, ggml::Tensor** end, const ggml::NodeRunner&);

    void forget() { early_.clear(); }

private:
    struct Early {
        ggml::Tensor** place;
        ggml::Tensor node;
        std::vector<float> result;
    };

    const Layout& layout_;
    Operators& operators_;
    std::vector<Early> early_;
};

}  // namespace tightfit
