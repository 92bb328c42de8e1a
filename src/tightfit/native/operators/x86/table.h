// All kernels, for one instruction set. Include it between BEGIN_TARGET and END_TARGET.
#pragma once

#include "attend.h"
#include "delta_rule.h"
#include "floats.h"
#include "gemm.h"
#include "gemv.h"
#include "quantize.h"

namespace tightfit::operators {
namespace {

// Unpacking a panel pays from four inputs on.
template <typename Isa, typename Format>
void multiply(const Strip& strip, std::byte* panel) {
    if (strip.pair_count == 1) return gemv<Isa, Format, 1>(strip);
    if (strip.pair_count == 2) return gemv<Isa, Format, 2>(strip);
    if (strip.pair_count == 3) return gemv<Isa, Format, 3>(strip);
    gemm<Isa, Format>(strip, panel);
}

template <typename Isa>
Multiply multiplier(Type type) {
    switch (type) {
        case Type::kF32:
            return multiply_floats<Isa>;
        case Type::kQ4_0:
            return multiply<Isa, Q4_0>;
        case Type::kQ5_0:
            return multiply<Isa, Q5_0>;
        case Type::kQ8_0:
            return multiply<Isa, Q8_0>;
        case Type::kQ2_K:
            return multiply<Isa, Q2_K>;
        case Type::kQ3_K:
            return multiply<Isa, Q3_K>;
        case Type::kQ4_K:
            return multiply<Isa, Q4_K>;
        case Type::kQ5_K:
            return multiply<Isa, Q5_K>;
        case Type::kQ6_K:
            return multiply<Isa, Q6_K>;
        case Type::kIQ4_NL:
            return multiply<Isa, IQ4_NL>;
        case Type::kIQ4_XS:
            return multiply<Isa, IQ4_XS>;
        case Type::kMXFP4:
            return multiply<Isa, MXFP4>;
        default:
            return nullptr;
    }
}

template <typename Isa>
constexpr Kernels kTable{quantize, multiplier<Isa>, attend<Isa>, delta_rule<Isa>};

}  // namespace
}  // namespace tightfit::operators
