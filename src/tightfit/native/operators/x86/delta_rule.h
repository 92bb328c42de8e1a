// The gated delta rule, for some rows of one head's state.
//
// For each token a row becomes fade * row + delta * key, where delta = beta * (value - fade * row
// . key). The output is the new row . query. That follows from the old row's two dot products, so
// a row is read twice and written once.
#pragma once

#include "simd.h"

namespace tightfit::operators {
namespace {

template <typename Isa>
void delta_rule(const DeltaInputs& in, size_t stream, size_t head, size_t first_row) {
    const size_t width = in.width;
    const size_t offset = ((stream * in.heads + head) * width + first_row) * width;
    const float scale = 1 / std::sqrt(static_cast<float>(width));
    const float* state = in.state + offset;
    for (size_t token = 0; token < in.tokens; ++token) {
        const std::byte* query = in.queries.at(token, head % in.query_heads, stream);
        const std::byte* key = in.keys.at(token, head % in.key_heads, stream);
        const std::byte* values = in.values.at(token, head, stream) + 4 * first_row;
        for (size_t line = 0; line < 4 * width; line += 64) {
            prefetch(query, in.queries.row + line);
            prefetch(key, in.keys.row + line);
        }
        prefetch(values, in.values.row);
        const float fade = std::exp(load<float>(in.gates.at(token, head, stream)));
        const float beta = load<float>(in.betas.at(token, head, stream));
        F8 products = {};
        for (size_t i = 0; i < width; i += 8)
            products = Isa::fma(load<F8>(key + 4 * i), load<F8>(query + 4 * i), products);
        const float overlap = sum_of(products);

        float* output =
            in.output + ((stream * in.tokens + token) * in.heads + head) * width + first_row;
        const size_t age = std::min(in.tokens - 1 - token, in.states_kept - 1);
        float* next = in.new_states + age * in.state_stride + offset;
        for (size_t row = 0; row < kDeltaRows; row += 4) {
            F8 by_key[4] = {}, by_query[4] = {};
            for (size_t i = 0; i < width; i += 8) {
                if (token == 0) {
                    prefetch(state, 4 * ((row + 8) * width + 4 * i));
                    prefetch(state, 4 * ((row + 8) * width + 4 * i) + 64);
                }
                UNROLL for (size_t r = 0; r < 4; ++r) {
                    const F8 old = load<F8>(state + (row + r) * width + i);
                    by_key[r] = Isa::fma(old, load<F8>(key + 4 * i), by_key[r]);
                    by_query[r] = Isa::fma(old, load<F8>(query + 4 * i), by_query[r]);
                }
            }
            const __m128 recalled = sums_of(by_key[0], by_key[1], by_key[2], by_key[3]) * fade;
            const __m128 read = sums_of(by_query[0], by_query[1], by_query[2], by_query[3]) * fade;
            const __m128 deltas = (load<__m128>(values + 4 * row) - recalled) * beta;
            store(output + row, (read + deltas * overlap) * scale);
            for (size_t i = 0; i < width; i += 8) {
                const F8 keys = load<F8>(key + 4 * i);
                UNROLL for (size_t r = 0; r < 4; ++r) {
                    const size_t at = (row + r) * width + i;
                    store(next + at,
                          Isa::fma(keys, splat<F8>(deltas[r]), load<F8>(state + at) * fade));
                }
            }
        }
        state = next;
    }
}

}  // namespace
}  // namespace tightfit::operators
