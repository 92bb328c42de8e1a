// The quantised types, each read as 256 weights at a time: scale * value - offset.
//
//   kBytes       of those 256
//   kLargest     of the values, which are unsigned bytes; or kSigned
//   kParts       scales for each group of 32
//   values()     of one group
//   factors()    the scales and offsets of all eight groups
#pragma once

#include "simd.h"

namespace tightfit::operators {
namespace {

constexpr int kSigned = 255;

struct Factors {
    F8 scales[2], offsets[2];  // by part
};

INLINE I8 bits_at(const std::byte* bytes, size_t shift, int32_t mask) {
    return load<I8>(bytes) >> static_cast<int>(shift) & mask * 0x01010101;
}

// The bits of each byte that start at `shift`, moved to just above a nibble.
INLINE I8 upper_bits_at(const std::byte* bytes, size_t shift, int32_t mask) {
    const Bytes loaded = load<Bytes>(bytes);
    const int up = 4 - static_cast<int>(shift);
    return I8(up >= 0 ? _mm256_slli_epi32(loaded, up) : _mm256_srli_epi32(loaded, -up)) &
           mask * 0x10101010;
}

// The low nibbles of 16 bytes, and then the high ones.
INLINE I8 nibbles(const std::byte* bytes) {
    const I8 twice = I8(_mm256_broadcastsi128_si256(load<__m128i>(bytes)));
    return twice >> I8{0, 0, 0, 0, 4, 4, 4, 4} & 0x0f0f0f0f;
}

INLINE I8 look_up(__m128i table, I8 indices) {
    return I8(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), Bytes(indices)));
}

INLINE I8 nonlinear_values(const std::byte* bytes) {
    return look_up(
        _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
        nibbles(bytes));
}

// Up to eight f16 numbers, `stride` bytes apart, and then zeros.
INLINE F8 gather_halves(const std::byte* first, size_t stride, size_t count = 8) {
    uint64_t packed[2] = {};
    UNROLL for (size_t i = 0; i < 8; ++i) {
        if (i < count) packed[i / 4] |= uint64_t{load<uint16_t>(first + i * stride)} << i % 4 * 16;
    }
    return _mm256_cvtph_ps(
        _mm_set_epi64x(static_cast<long long>(packed[1]), static_cast<long long>(packed[0])));
}

INLINE Factors centred(F8 scales, float zero) { return {{scales, F8{}}, {scales * zero, F8{}}}; }

// Two signed bytes for each group, one for each half.
INLINE Factors paired(__m128i scales, F8 factor, float zero) {
    const I8 pairs = I8(_mm256_cvtepi16_epi32(scales));
    const I8 firsts = I8(_mm256_slli_epi32(Bytes(pairs), 24)) >> 24;
    const F8 first = convert<F8>(firsts) * factor, second = convert<F8>(pairs >> 8) * factor;
    return {{first, second}, {first * zero, second * zero}};
}

// Eight scales and eight minimums of 6 bits, after an f16 factor for each kind.
INLINE Factors packed_factors(const std::byte* block) {
    const __m128i head = load<__m128i>(block);
    const __m128i low = _mm_srlv_epi32(_mm_shuffle_epi32(head, 0xed), _mm_setr_epi32(0, 0, 0, 4));
    const __m128i high = _mm_srli_epi32(_mm_shuffle_epi32(head, 0xa5), 2);
    const __m128i both =
        (low & _mm_set1_epi64x(0x0f0f0f0f3f3f3f3f)) | (high & _mm_set1_epi64x(0x3030303000000000));
    const F8 scales = convert<F8>(I8(_mm256_cvtepu8_epi32(both)));
    const F8 minimums = convert<F8>(I8(_mm256_cvtepu8_epi32(_mm_unpackhi_epi64(both, both))));
    const F8 pair = _mm256_cvtph_ps(_mm_set1_epi32(load<int32_t>(block)));
    return {{scales * _mm256_moveldup_ps(pair), F8{}}, {minimums * _mm256_movehdup_ps(pair), F8{}}};
}

template <size_t bytes, int largest, size_t parts = 1>
struct Format {
    static constexpr size_t kBytes = bytes, kParts = parts;
    static constexpr int kLargest = largest;
};

struct Q2_K : Format<84, 3, 2> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        return bits_at(block + 16 + group / 4 * 32, group % 4 * 2, 3);
    }

    static INLINE Factors factors(const std::byte* block) {
        const I8 pairs = I8(_mm256_cvtepu16_epi32(load<__m128i>(block)));
        const F8 scale = splat_half(block + 80), minimum = splat_half(block + 82);
        return {{convert<F8>(pairs & 15) * scale, convert<F8>(pairs >> 8 & 15) * scale},
                {convert<F8>(pairs >> 4 & 15) * minimum, convert<F8>(pairs >> 12) * minimum}};
    }
};

struct Q3_K : Format<110, 7, 2> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        return Q2_K::values(block + 16, group) | upper_bits_at(block, group, 1) >> 2;
    }

    // Sixteen scales of 6 bits: eight bytes of nibbles, and four of the upper bits.
    static INLINE Factors factors(const std::byte* block) {
        const __m128i nibbles = _mm_srlv_epi32(_mm_set1_epi64x(load<long long>(block + 96)),
                                               _mm_setr_epi32(0, 0, 4, 4));
        const __m128i upper =
            _mm_srlv_epi32(_mm_set1_epi32(load<int32_t>(block + 104)), _mm_setr_epi32(0, 2, 4, 6));
        const __m128i scales =
            (nibbles & _mm_set1_epi8(15)) | _mm_slli_epi32(upper & _mm_set1_epi8(3), 4);
        return paired(_mm_sub_epi8(scales, _mm_set1_epi8(32)), splat_half(block + 108), 4);
    }
};

struct Q4_K : Format<144, 15> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        return bits_at(block + 16 + group / 2 * 32, group % 2 * 4, 15);
    }

    static INLINE Factors factors(const std::byte* block) { return packed_factors(block); }
};

struct Q5_K : Format<176, 31> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        return Q4_K::values(block + 32, group) | upper_bits_at(block + 16, group, 1);
    }

    static INLINE Factors factors(const std::byte* block) { return packed_factors(block); }
};

struct Q6_K : Format<210, 63, 2> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        const size_t half = group / 4, within = group % 4;
        return bits_at(block + half * 64 + within % 2 * 32, within / 2 * 4, 15) |
               upper_bits_at(block + 128 + half * 32, 2 * within, 3);
    }

    static INLINE Factors factors(const std::byte* block) {
        return paired(load<__m128i>(block + 192), splat_half(block + 208), 32);
    }
};

struct IQ4_XS : Format<136, kSigned> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        return nonlinear_values(block + 8 + 16 * group);
    }

    static INLINE Factors factors(const std::byte* block) {
        const I8 groups = {0, 1, 2, 3, 4, 5, 6, 7};
        const I8 low = splat<I8>(load<int32_t>(block + 4)) >> 4 * groups & 15;
        const I8 high = splat<I8>(load<int32_t>(block)) >> (16 + 2 * groups) & 3;
        return centred(convert<F8>((low | high << 4) - 32) * splat_half(block), 0);
    }
};

// The remaining types have a small block for each group.

struct Q8_0 : Format<8 * 34, kSigned> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        return load<I8>(block + 34 * group + 2);
    }

    static INLINE Factors factors(const std::byte* block) {
        return centred(gather_halves(block, 34), 0);
    }
};

struct Q4_0 : Format<8 * 18, 15> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        return nibbles(block + 18 * group + 2);
    }

    static INLINE Factors factors(const std::byte* block) {
        return centred(gather_halves(block, 18), 8);
    }
};

struct Q5_0 : Format<8 * 22, 31> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        const std::byte* small = block + 22 * group;
        // Each byte gets the byte that holds its fifth bit, and then tests that bit.
        const Bytes spread = _mm256_shuffle_epi8(
            _mm256_set1_epi32(load<int32_t>(small + 2)),
            _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303));
        const Bytes bit = _mm256_set1_epi64x(static_cast<long long>(0x8040201008040201));
        return nibbles(small + 6) | (I8(_mm256_cmpeq_epi8(spread & bit, bit)) & 0x10101010);
    }

    static INLINE Factors factors(const std::byte* block) {
        return centred(gather_halves(block, 22), 16);
    }
};

struct IQ4_NL : Format<8 * 18, kSigned> {
    static INLINE I8 values(const std::byte* block, size_t group) {
        return nonlinear_values(block + 18 * group + 2);
    }

    static INLINE Factors factors(const std::byte* block) {
        return centred(gather_halves(block, 18), 0);
    }
};

struct MXFP4 : Format<8 * 17, 24> {
    // Twice the E2M1 number, plus 12.
    static INLINE I8 values(const std::byte* block, size_t group) {
        return look_up(_mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0),
                       nibbles(block + 17 * group + 1));
    }

    static INLINE Factors factors(const std::byte* block) {
        uint64_t packed = 0;
        UNROLL for (size_t i = 0; i < 8; ++i) {
            packed |= uint64_t{load<uint8_t>(block + 17 * i)} << 8 * i;
        }
        const I8 exponents =
            I8(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(static_cast<long long>(packed))));
        return centred(F8(exponents << 23) * 0.5f, 12);
    }
};

// Copies a row's last block, of fewer than eight groups, to where zeros follow it.
template <typename Format>
const std::byte* padded(const std::byte* block, size_t groups, std::byte* room) {
    std::memset(room, 0, Format::kBytes);
    std::memcpy(room, block, groups * (Format::kBytes / 8));
    return room;
}

}  // namespace
}  // namespace tightfit::operators
