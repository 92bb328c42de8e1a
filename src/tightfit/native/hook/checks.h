// Turns on each operator that gives this engine's own results on small nodes.
#pragma once

#include "operators.h"

namespace tightfit {

// One that differs stays off, and is marked in the counters. Throws if none can run here.
void enable_operators(Operators&, const operators::Kernels&, const ggml::Api&, ggml::FindSymbol,
                      const Layout&, Counters&);

}  // namespace tightfit
