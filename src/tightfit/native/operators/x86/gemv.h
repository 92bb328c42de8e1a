// Quantised weights times a few inputs. Memory sets the pace, so the rows are read straight on.
#pragma once

#include "formats.h"

namespace tightfit::operators {
namespace {

constexpr size_t kReadAhead = 4096;

// The dot products of four groups: those of their first halves, and then of their second ones.
template <typename Isa, int largest>
INLINE I8 dot_groups(const I8 (&weights)[4], const int8_t* input) {
    I8 sums[4];
    UNROLL for (size_t i = 0; i < 4; ++i) {
        const I8 values = load<I8>(input + i * kGroup);
        if constexpr (largest == kSigned) {
            sums[i] = widen_words(multiply_signed_bytes(weights[i], values));
        } else if constexpr (Isa::kVnni) {
            sums[i] = Isa::dot_bytes(I8{}, weights[i], values);
        } else {
            sums[i] = multiply_bytes(weights[i], values);
        }
    }
    if constexpr (largest == kSigned || Isa::kVnni) {
        return add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
    } else {  // the sums stay in 16 bits for as long as they cannot overflow
        const I8 a = add_words(even_lanes(sums[0], sums[1]), odd_lanes(sums[0], sums[1]));
        const I8 b = add_words(even_lanes(sums[2], sums[3]), odd_lanes(sums[2], sums[3]));
        if (largest > 32) return add_neighbours(widen_words(a), widen_words(b));
        return widen_words(add_words(even_lanes(a, b), odd_lanes(a, b)));
    }
}

template <typename Isa, typename Format, size_t count>
INLINE void add_block(const std::byte* block, const InputBlock* const (&inputs)[count],
                      size_t index, F8 (&totals)[count]) {
    I8 dots[count][2];
    UNROLL for (size_t half = 0; half < 2; ++half) {
        I8 weights[4];
        UNROLL for (size_t i = 0; i < 4; ++i) weights[i] = Format::values(block, 4 * half + i);
        UNROLL for (size_t i = 0; i < count; ++i) {
            const int8_t* values = inputs[i][index].values + half * kBlock / 2;
            dots[i][half] = dot_groups<Isa, Format::kLargest>(weights, values);
        }
    }
    const Factors factors = Format::factors(block);
    UNROLL for (size_t i = 0; i < count; ++i) {
        const InputBlock& input = inputs[i][index];
        const I8 first = low_halves(dots[i][0], dots[i][1]);
        const I8 second = high_halves(dots[i][0], dots[i][1]);
        const F8 scales = load<F8>(input.scales);
        if constexpr (Format::kParts == 2) {
            const F8 sum = Isa::fma(convert<F8>(first), factors.scales[0],
                                    convert<F8>(second) * factors.scales[1]);
            const F8 offset = Isa::fma(factors.offsets[0], load<F8>(input.half_sums[0]),
                                       factors.offsets[1] * load<F8>(input.half_sums[1]));
            totals[i] += Isa::fma(sum, scales, -offset);
        } else {
            totals[i] =
                Isa::fma(convert<F8>(first + second), factors.scales[0] * scales, totals[i]);
            if (Format::kLargest != kSigned)
                totals[i] = Isa::fma(-factors.offsets[0], load<F8>(input.sums), totals[i]);
        }
    }
}

template <typename Isa, typename Format, size_t count>
void gemv(const Strip& strip) {
    const InputBlock* inputs[count];
    for (size_t i = 0; i < count; ++i)
        inputs[i] = static_cast<const InputBlock*>(strip.pairs[i].input);
    const size_t blocks = strip.columns / kBlock, last_groups = strip.columns % kBlock / kGroup;
    for (size_t ahead = 0; ahead < kReadAhead; ahead += 64)
        prefetch(strip.weights, strip.first_row * strip.row_bytes + ahead);

    for (size_t row = strip.first_row; row < strip.end_row; ++row) {
        const std::byte* block = strip.weights + row * strip.row_bytes;
        F8 totals[count] = {};
        for (size_t index = 0; index < blocks; ++index, block += Format::kBytes) {
            UNROLL for (size_t line = 0; line < Format::kBytes; line += 64) {
                prefetch(block, kReadAhead + line);
            }
            add_block<Isa, Format>(block, inputs, index, totals);
        }
        if (last_groups) {
            std::byte room[Format::kBytes];
            add_block<Isa, Format>(padded<Format>(block, last_groups, room), inputs, blocks,
                                   totals);
        }
        UNROLL for (size_t i = 0; i < count; ++i) strip.pairs[i].output[row] = sum_of(totals[i]);
    }
}

}  // namespace
}  // namespace tightfit::operators
