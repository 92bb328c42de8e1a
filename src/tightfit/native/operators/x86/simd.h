// Vectors of 8 and of 16 lanes, and the few operations on them that C++ has no operator for.
//
// An `Isa` adds what differs between the instruction sets:
//   kLanes                 of its widest vectors
//   kVnni                  whether it has dot_bytes
//   dot_bytes(sum, u, s)   adds to each lane four products of an unsigned byte with a signed one
//   dot_words(sum, a, b)   adds to each lane two products of 16-bit numbers
//   fma(a, b, c)
#pragma once

namespace tightfit::operators {
namespace {

using F8 = float __attribute__((vector_size(32)));
using I8 = int32_t __attribute__((vector_size(32)));
using F16 = float __attribute__((vector_size(64)));
using I16 = int32_t __attribute__((vector_size(64)));
using Bytes = __m256i;

template <size_t lanes>
struct Vectors {
    using Floats = F8;
    using Ints = I8;
};

template <>
struct Vectors<16> {
    using Floats = F16;
    using Ints = I16;
};

template <size_t lanes>
using Floats = typename Vectors<lanes>::Floats;
template <size_t lanes>
using Ints = typename Vectors<lanes>::Ints;

template <typename Value>
INLINE Value load(const void* from) {
    Value value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <typename Value>
INLINE void store(void* to, Value value) {
    std::memcpy(to, &value, sizeof value);
}

// Subtracting zero is exact, so this compiles to a plain broadcast.
template <typename Vector, typename Number>
INLINE Vector splat(Number number) {
    return number - Vector{};
}

template <typename Vector>
INLINE Vector larger(Vector a, Vector b) {
    return a > b ? a : b;
}

template <typename To, typename From>
INLINE To convert(From vector) {
    return __builtin_convertvector(vector, To);
}

// Stops the compiler from reordering a chain of sums into more values than there are registers.
INLINE void pin(I8& vector) { __asm__("" : "+x"(vector)); }

// The address may lie past the end of the data, which a prefetch allows and a pointer does not.
INLINE void prefetch(const void* base, size_t offset) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

INLINE void prefetch_to_l2(const void* base, size_t offset) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0,
                       2);
}

INLINE float load_half(const void* from) { return _cvtsh_ss(load<uint16_t>(from)); }

INLINE F8 splat_half(const void* from) {
    return _mm256_cvtph_ps(_mm_set1_epi16(load<int16_t>(from)));
}

INLINE F8 absolute(F8 x) { return F8(I8(x) & 0x7fffffff); }

INLINE float sum_of(F8 x) {
    __m128 sum = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

INLINE float largest_of(F8 x) {
    __m128 most = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    most = _mm_max_ps(most, _mm_movehl_ps(most, most));
    return _mm_max_ss(most, _mm_movehdup_ps(most))[0];
}

// Within each half of the vectors: lanes 0 and 2 of `a` and of `b`; and then lanes 1 and 3.
template <typename Vector>
INLINE Vector even_lanes(Vector a, Vector b) {
    return Vector(_mm256_shuffle_ps(__m256(a), __m256(b), 0x88));
}

template <typename Vector>
INLINE Vector odd_lanes(Vector a, Vector b) {
    return Vector(_mm256_shuffle_ps(__m256(a), __m256(b), 0xdd));
}

template <typename Vector>
INLINE Vector add_neighbours(Vector a, Vector b) {
    return even_lanes(a, b) + odd_lanes(a, b);
}

template <typename Vector>
INLINE Vector low_halves(Vector a, Vector b) {
    return Vector(_mm256_permute2f128_ps(__m256(a), __m256(b), 0x20));
}

template <typename Vector>
INLINE Vector high_halves(Vector a, Vector b) {
    return Vector(_mm256_permute2f128_ps(__m256(a), __m256(b), 0x31));
}

// The sum of each of four vectors.
INLINE __m128 sums_of(F8 a, F8 b, F8 c, F8 d) {
    const F8 halves = add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// Stores lane i of every row at `to + i * stride`.
INLINE void store_transposed(const I8 (&rows)[8], int32_t* to, size_t stride) {
    I8 even[4], odd[4];
    UNROLL for (size_t i = 0; i < 4; ++i) {
        even[i] = even_lanes(rows[2 * i], rows[2 * i + 1]);
        odd[i] = odd_lanes(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLL for (size_t lane = 0; lane < 4; ++lane) {
        const I8* from = lane % 2 ? odd : even;
        const I8 top = lane < 2 ? even_lanes(from[0], from[1]) : odd_lanes(from[0], from[1]);
        const I8 bottom = lane < 2 ? even_lanes(from[2], from[3]) : odd_lanes(from[2], from[3]);
        store(to + lane * stride, low_halves(top, bottom));
        store(to + (lane + 4) * stride, high_halves(top, bottom));
    }
}

// AVX2's steps towards dot_bytes: sums of two products in 16 bits, and of neighbours in 32.
INLINE I8 multiply_bytes(I8 unsigned_bytes, I8 signed_bytes) {
    return I8(_mm256_maddubs_epi16(Bytes(unsigned_bytes), Bytes(signed_bytes)));
}

INLINE I8 multiply_signed_bytes(I8 a, I8 b) {
    return multiply_bytes(I8(_mm256_abs_epi8(Bytes(a))), I8(_mm256_sign_epi8(Bytes(b), Bytes(a))));
}

INLINE I8 add_words(I8 a, I8 b) { return I8(_mm256_add_epi16(Bytes(a), Bytes(b))); }

INLINE I8 widen_words(I8 words) {
    return I8(_mm256_madd_epi16(Bytes(words), _mm256_set1_epi16(1)));
}

// 2 to the power of x <= 0, to within 3e-7. Below 2^-40 it is 0, which keeps denormals away.
template <typename Isa, size_t lanes>
INLINE Floats<lanes> power_of_2(Floats<lanes> x) {
    using F = Floats<lanes>;
    const F shifted = x + 12582912.0f;  // 1.5 * 2^23, which leaves the rounded x in the last bits
    const F rest = x - (shifted - 12582912.0f);
    F sum = splat<F>(1.5403530e-4f);
    sum = Isa::fma(sum, rest, splat<F>(1.3333558e-3f));
    sum = Isa::fma(sum, rest, splat<F>(9.6181291e-3f));
    sum = Isa::fma(sum, rest, splat<F>(5.5504109e-2f));
    sum = Isa::fma(sum, rest, splat<F>(2.4022651e-1f));
    sum = Isa::fma(sum, rest, splat<F>(6.9314718e-1f));
    sum = Isa::fma(sum, rest, splat<F>(1.0f));
    const F power = F(((Ints<lanes>(shifted) + 127) & 255) << 23);
    return x < -40.0f ? F{} : sum * power;
}

struct Avx2 {
    static constexpr size_t kLanes = 8;
    static constexpr bool kVnni = false;

    static INLINE F8 fma(F8 a, F8 b, F8 c) { return _mm256_fmadd_ps(a, b, c); }

    static INLINE I8 dot_words(I8 sum, I8 a, I8 b) {
        sum = I8(_mm256_add_epi32(Bytes(sum), _mm256_madd_epi16(Bytes(a), Bytes(b))));
        pin(sum);
        return sum;
    }
};

}  // namespace
}  // namespace tightfit::operators
