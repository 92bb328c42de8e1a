// Spares a recurrent layer the two copies of its state, which take longer than its arithmetic.
//
// The engine fetches the state from its cache, computes the delta net, and stores the new state.
// If nothing else looks at those copies, the operator works in the cache itself.
#pragma once

#include <optional>

#include "operators/kernels.h"
#include "proof.h"

namespace tightfit {

struct InPlace {
    ggml::Tensor **fetch, **store;  // the nodes to leave out; only views lie between step and store
    operators::DeltaInputs inputs;
};

// `step` is a node between `begin` and `end` that read_delta_net() accepts.
std::optional<InPlace> find_in_place(ggml::Tensor** begin, ggml::Tensor** step, ggml::Tensor** end,
                                     const Layout&);

}  // namespace tightfit
