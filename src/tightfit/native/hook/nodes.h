// Reads the engine's nodes for the operators. A node with anything unknown in it is declined.
#pragma once

#include <optional>

#include "ggml.h"
#include "operators/kernels.h"

namespace tightfit {

bool has_float_rows(const ggml::Tensor&);

// For elements of four bytes.
bool is_contiguous(const ggml::Tensor&, int type);

// A MUL_MAT or MUL_MAT_ID node whose weights are as in the file, and whose input is rows of floats.
bool is_plain_matmul(const ggml::Tensor& node, size_t inputs);

// Whether two such nodes can be computed at once, from one quantised copy of their input.
bool share_input(const ggml::Tensor& first, const ggml::Tensor& second);

// With `has_cells`, a sixth input lists the rows of the cache that each stream attends to.
std::optional<operators::AttentionInputs> read_attention(const ggml::Tensor& node, bool has_cells);

std::optional<operators::DeltaInputs> read_delta_net(const ggml::Tensor& node);

}  // namespace tightfit
