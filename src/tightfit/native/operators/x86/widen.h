// Turns a row of the KV cache into 16-bit integers with one scale.
//
// Those multiply twice as fast as floats, and with 14 bits are about as fine as f16.
#pragma once

#include "formats.h"

namespace tightfit::operators {
namespace {

constexpr float kLargestWord = 8128;  // 127 * 64

// Each returns the scale.
using Widen = float (*)(const std::byte* row, size_t width, int16_t* words);

INLINE Bytes round_to_words(F8 first, F8 second) {
    const Bytes packed = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
    return _mm256_permute4x64_epi64(packed, 0xd8);
}

// Without their signs, f16 numbers are ordered as their bits are.
INLINE float largest_half(Bytes magnitudes) {
    const __m128i most =
        _mm_max_epu16(_mm256_castsi256_si128(magnitudes), _mm256_extracti128_si256(magnitudes, 1));
    return _mm_cvtph_ps(~_mm_minpos_epu16(~most))[0];
}

float widen_f16(const std::byte* row, size_t width, int16_t* words) {
    Bytes most = {};
    for (size_t i = 0; i < width; i += 16)
        most = _mm256_max_epu16(most, load<Bytes>(row + 2 * i) & _mm256_set1_epi16(0x7fff));
    const float largest = largest_half(most), factor = largest > 0 ? kLargestWord / largest : 0;
    for (size_t i = 0; i < width; i += 16) {
        const F8 first = _mm256_cvtph_ps(load<__m128i>(row + 2 * i));
        const F8 second = _mm256_cvtph_ps(load<__m128i>(row + 2 * i + 16));
        store(words + i, round_to_words(first * factor, second * factor));
    }
    return largest * (1 / kLargestWord);
}

// For Q8_0 and Q4_0. A value moves to the top of its word, and is then scaled down by its block's
// scale over the row's largest.
template <typename Format>
INLINE float widen_groups(const std::byte* row, size_t groups, int16_t* words) {
    constexpr size_t stride = Format::kBytes / 8;
    constexpr bool is_signed = Format::kLargest == kSigned;
    constexpr float kTop = is_signed ? 256 : 4096;  // a value's step, once it has moved
    F8 most = {};
    for (size_t first = 0; first < groups; first += 8)
        most = larger(most, absolute(gather_halves(row + first * stride, stride, groups - first)));
    const float largest = largest_of(most), factor = largest > 0 ? kLargestWord / largest : 0;
    for (size_t first = 0; first < groups; first += 8, row += Format::kBytes) {
        const Bytes wide = _mm256_cvtps_epi32(gather_halves(row, stride, groups - first) * factor);
        int32_t ratios[8];  // each in both of its words
        store(ratios, _mm256_blend_epi16(wide, _mm256_slli_epi32(wide, 16), 0xaa));
        UNROLL for (size_t group = 0; group < 8; ++group) {
            if (first + group == groups) break;
            const Bytes ratio = _mm256_set1_epi32(ratios[group]);
            Bytes values = Bytes(Format::values(row, group));
            if (!is_signed) values = _mm256_slli_epi16(values, 4) ^ _mm256_set1_epi8(-128);
            values = _mm256_permute4x64_epi64(values, 0xd8);
            store(words, _mm256_mulhrs_epi16(_mm256_unpacklo_epi8(Bytes{}, values), ratio));
            store(words + 16, _mm256_mulhrs_epi16(_mm256_unpackhi_epi8(Bytes{}, values), ratio));
            words += kGroup;
        }
    }
    return largest * (32768 / kTop / kLargestWord);
}

// The usual widths are compiled without loops.
template <typename Format>
float widen_blocks(const std::byte* row, size_t width, int16_t* words) {
    if (width == 256) return widen_groups<Format>(row, 8, words);
    if (width == 128) return widen_groups<Format>(row, 4, words);
    return widen_groups<Format>(row, width / kGroup, words);
}

Widen widener(Type type) {
    return type == Type::kF16    ? widen_f16
           : type == Type::kQ8_0 ? widen_blocks<Q8_0>
                                 : widen_blocks<Q4_0>;
}

size_t cache_row_bytes(Type type, size_t width) {
    return type == Type::kF16
               ? 2 * width
               : width * (type == Type::kQ8_0 ? Q8_0::kBytes : Q4_0::kBytes) / kBlock;
}

}  // namespace
}  // namespace tightfit::operators
