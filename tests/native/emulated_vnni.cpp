// The VNNI kernels for a CPU that has only AVX2: the same templates, with vectors of LANES lanes,
// and with the three instructions that they need written out. The table is named TABLE.
#include "operators/x86/target.h"

BEGIN_TARGET("avx2,fma,f16c")
#include "operators/x86/table.h"

namespace tightfit::operators {
namespace {

// Adds the products of the small numbers in each 32-bit lane. Like the CPU, it wraps round.
template <typename A, typename B>
__attribute__((noinline)) void add_products(void* sums, const void* a, const void* b,
                                            size_t lanes) {
    constexpr size_t count = 4 / sizeof(A);
    for (size_t i = 0; i < lanes * count; ++i) {
        const int product =
            load<A>(static_cast<const A*>(a) + i) * load<B>(static_cast<const B*>(b) + i);
        uint32_t* sum = static_cast<uint32_t*>(sums) + i / count;
        store(sum, load<uint32_t>(sum) + static_cast<uint32_t>(product));
    }
}

struct Emulated {
    static constexpr size_t kLanes = LANES;
    static constexpr bool kVnni = true;

    template <typename F>
    __attribute__((noinline)) static F fma(F a, F b, F c) {
        return a * b + c;
    }

    template <typename I>
    __attribute__((noinline)) static I dot_bytes(I sum, I a, I b) {
        add_products<uint8_t, int8_t>(&sum, &a, &b, sizeof sum / 4);
        return sum;
    }

    template <typename I>
    __attribute__((noinline)) static I dot_words(I sum, I a, I b) {
        add_products<int16_t, int16_t>(&sum, &a, &b, sizeof sum / 4);
        return sum;
    }
};

}  // namespace

extern const Kernels TABLE = kTable<Emulated>;

}  // namespace tightfit::operators
END_TARGET
