// What the pager has done so far. It lives in memory shared with the gateway's process, which
// reads it through the same declaration in job.py.
#pragma once

#include <atomic>
#include <cstdint>

namespace tightfit {

struct Counters {
    std::atomic<uint64_t> attached{};
    std::atomic<uint64_t> hits{};    // expert matrices that were in the pool when needed
    std::atomic<uint64_t> misses{};  // and those that had to be read
    std::atomic<uint64_t> evictions{};
    std::atomic<uint64_t> bytes_read{};
    std::atomic<uint64_t> buffered_reads{};  // reads that went through the OS's cache
    std::atomic<uint64_t> wait_nanoseconds{};
    std::atomic<uint64_t> failures{};
    char last_failure[1024]{};
};

static_assert(std::atomic<uint64_t>::is_always_lock_free && sizeof(std::atomic<uint64_t>) == 8);

}  // namespace tightfit
