// Weights in f32, which is what routers have, times inputs that stay floats.
#pragma once

#include "simd.h"

namespace tightfit::operators {
namespace {

template <typename Isa, size_t count>
void float_tiles(const Strip& strip, const Pair* pairs) {
    for (size_t row = strip.first_row; row < strip.end_row; row += 4) {
        const std::byte* rows[4];
        for (size_t r = 0; r < 4; ++r)
            rows[r] = strip.weights + std::min(row + r, strip.end_row - 1) * strip.row_bytes;
        F8 sums[count][4] = {};
        for (size_t at = 0; at < strip.columns * sizeof(float); at += sizeof(F8)) {
            if (count == 1) {  // the next four rows
                prefetch(rows[0], 4 * strip.row_bytes + 4 * at);
                prefetch(rows[0], 4 * strip.row_bytes + 4 * at + 64);
            }
            UNROLL for (size_t r = 0; r < 4; ++r) {
                const F8 weights = load<F8>(rows[r] + at);
                UNROLL for (size_t i = 0; i < count; ++i) {
                    const F8 input = load<F8>(static_cast<const std::byte*>(pairs[i].input) + at);
                    sums[i][r] = Isa::fma(weights, input, sums[i][r]);
                }
            }
        }
        UNROLL for (size_t i = 0; i < count; ++i) {
            const __m128 results = sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
            const size_t valid = std::min<size_t>(4, strip.end_row - row);
            std::memcpy(pairs[i].output + row, &results, valid * sizeof(float));
        }
    }
}

template <typename Isa>
void multiply_floats(const Strip& strip, std::byte*) {
    size_t done = 0;
    for (; done + 3 <= strip.pair_count; done += 3) float_tiles<Isa, 3>(strip, strip.pairs + done);
    if (strip.pair_count - done == 2) float_tiles<Isa, 2>(strip, strip.pairs + done);
    if (strip.pair_count - done == 1) float_tiles<Isa, 1>(strip, strip.pairs + done);
}

}  // namespace
}  // namespace tightfit::operators
