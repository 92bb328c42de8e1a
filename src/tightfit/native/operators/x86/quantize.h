// Quantises an input row to 8 bits, with a scale for each 32 values.
#pragma once

#include "simd.h"

namespace tightfit::operators {
namespace {

void quantize(const float* row, size_t columns, InputBlock* blocks) {
    if (columns % kBlock) std::memset(&blocks[columns / kBlock], 0, sizeof(InputBlock));
    for (size_t group = 0; group < columns / kGroup; ++group, row += kGroup) {
        F8 floats[4], most = {};
        UNROLL for (size_t i = 0; i < 4; ++i) {
            floats[i] = load<F8>(row + 8 * i);
            most = larger(most, absolute(floats[i]));
        }
        const float largest = largest_of(most), scale = largest / 127;
        const float inverse = largest > 1e-30f ? 127 / largest : 0;
        Bytes whole[4];
        UNROLL for (size_t i = 0; i < 4; ++i) whole[i] = _mm256_cvtps_epi32(floats[i] * inverse);
        const Bytes packed = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                                                _mm256_packs_epi32(whole[2], whole[3]));
        const I8 values =
            I8(_mm256_permutevar8x32_epi32(packed, Bytes(I8{0, 4, 1, 5, 2, 6, 3, 7})));
        I8 sums = widen_words(multiply_bytes(splat<I8>(0x01010101), values));
        sums = add_neighbours(sums, sums);
        sums = add_neighbours(sums, sums);

        InputBlock& block = blocks[group / 8];
        const size_t index = group % 8;
        store(block.values + index * kGroup, values);
        block.scales[index] = scale;
        block.sums[index] = scale * static_cast<float>(sums[0] + sums[4]);
        block.half_sums[0][index] = scale * static_cast<float>(sums[0]);
        block.half_sums[1][index] = scale * static_cast<float>(sums[4]);
    }
}

}  // namespace
}  // namespace tightfit::operators
