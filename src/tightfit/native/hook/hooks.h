// Puts the pager and the operators between the engine and its backends, by replacing a few
// function pointers.
#pragma once

#include "ggml.h"

namespace tightfit {

// Does nothing the second time. If it throws, the engine is untouched.
void install_hooks(ggml::FindSymbol);

}  // namespace tightfit
