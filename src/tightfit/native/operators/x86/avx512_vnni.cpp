#ifdef __x86_64__
#include "target.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")
#include "table.h"

namespace tightfit::operators {
namespace {

struct Avx512Vnni : Avx2 {
    static constexpr size_t kLanes = 16;
    static constexpr bool kVnni = true;

    using Avx2::fma;

    static INLINE F16 fma(F16 a, F16 b, F16 c) { return _mm512_fmadd_ps(a, b, c); }

    static INLINE I8 dot_bytes(I8 sum, I8 a, I8 b) {
        return I8(_mm256_dpbusd_epi32(Bytes(sum), Bytes(a), Bytes(b)));
    }

    static INLINE I16 dot_bytes(I16 sum, I16 a, I16 b) {
        return I16(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
    }

    static INLINE I8 dot_words(I8 sum, I8 a, I8 b) {
        return I8(_mm256_dpwssd_epi32(Bytes(sum), Bytes(a), Bytes(b)));
    }

    static INLINE I16 dot_words(I16 sum, I16 a, I16 b) {
        return I16(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
    }
};

}  // namespace

extern const Kernels kAvx512VnniKernels = kTable<Avx512Vnni>;

}  // namespace tightfit::operators
END_TARGET
#endif
