// Which of the tables this CPU can run.
#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace tightfit::operators {

#ifdef __x86_64__

extern const Kernels kAvx2Kernels, kAvxVnniKernels, kAvx512VnniKernels;

namespace {

struct Leaf {
    Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }

    unsigned a = 0, b = 0, c = 0, d = 0;
};

template <typename... Bits>
bool has(unsigned word, Bits... bits) {
    return ((word >> bits & 1) && ...);
}

// The registers that the OS saves when it switches threads.
unsigned saved_registers() {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

}  // namespace

const Kernels* kernels_at(Level level) {
    const Leaf basic(1, 0), extended(7, 0);
    // FMA, OSXSAVE, AVX and F16C; AVX2; the XMM and YMM registers.
    if (!has(basic.c, 12, 27, 28, 29) || !has(extended.b, 5) || !has(saved_registers(), 1, 2))
        return nullptr;
    const bool avx_vnni = extended.a >= 1 && has(Leaf(7, 1).a, 4);
    // F, DQ, BW and VL; VNNI; the mask and ZMM registers.
    const bool avx512 =
        has(extended.b, 16, 17, 30, 31) && has(extended.c, 11) && has(saved_registers(), 5, 6, 7);
    if (level == Level::kAvx2) return &kAvx2Kernels;
    if (level == Level::kAvxVnni && avx_vnni) return &kAvxVnniKernels;
    return level == Level::kAvx512Vnni && avx512 ? &kAvx512VnniKernels : nullptr;
}

#else

const Kernels* kernels_at(Level) { return nullptr; }

#endif

}  // namespace tightfit::operators
