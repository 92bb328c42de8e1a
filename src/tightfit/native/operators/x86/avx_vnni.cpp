#ifdef __x86_64__
#include "target.h"

BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "table.h"

namespace tightfit::operators {
namespace {

struct AvxVnni : Avx2 {
    static constexpr bool kVnni = true;

    static INLINE I8 dot_bytes(I8 sum, I8 a, I8 b) {
        return I8(_mm256_dpbusd_avx_epi32(Bytes(sum), Bytes(a), Bytes(b)));
    }

    static INLINE I8 dot_words(I8 sum, I8 a, I8 b) {
        return I8(_mm256_dpwssd_avx_epi32(Bytes(sum), Bytes(a), Bytes(b)));
    }
};

}  // namespace

extern const Kernels kAvxVnniKernels = kTable<AvxVnni>;

}  // namespace tightfit::operators
END_TARGET
#endif
