#include "pool.h"

#include <stdexcept>
#include <string>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <sys/resource.h>
#endif

namespace tightfit {

Pool::Pool(size_t size) : size_(size) {
#ifdef _WIN32
    void* memory = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
#else
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (memory == MAP_FAILED) memory = nullptr;
#endif
    if (!memory) {
        throw std::runtime_error("the system refused " + std::to_string(size >> 20) +
                                 " MiB for weights");
    }
#ifdef MADV_HUGEPAGE
    // Fewer TLB misses in the kernels, and a read becomes one transfer instead of hundreds.
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    data_ = static_cast<std::byte*>(memory);
}

bool Pool::lock() {
#ifdef _WIN32
    // A process may lock no more than its minimum working set.
    HANDLE self = GetCurrentProcess();
    SIZE_T least, most;
    return GetProcessWorkingSetSize(self, &least, &most) &&
           SetProcessWorkingSetSize(self, least + size_, most + size_) && VirtualLock(data_, size_);
#else
    if (rlimit limit; getrlimit(RLIMIT_MEMLOCK, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_MEMLOCK, &limit);
    }
    return mlock(data_, size_) == 0;
#endif
}

Pool::~Pool() {
#ifdef _WIN32
    VirtualFree(data_, 0, MEM_RELEASE);
#else
    munmap(data_, size_);
#endif
}

}  // namespace tightfit
