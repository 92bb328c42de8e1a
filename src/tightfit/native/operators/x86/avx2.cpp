#ifdef __x86_64__
#include "target.h"

BEGIN_TARGET("avx2,fma,f16c")
#include "table.h"
END_TARGET

namespace tightfit::operators {

extern const Kernels kAvx2Kernels = kTable<Avx2>;

}  // namespace tightfit::operators
#endif
