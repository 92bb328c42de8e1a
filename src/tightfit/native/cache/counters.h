// What the library has done so far. It lives in memory shared with the gateway's process, which
// reads it through the same declaration in counters.py.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>

namespace tightfit {

enum OperatorKind { kAttentionNodes, kExpertNodes, kMatrixNodes, kDeltaNodes, kOperatorKinds };

struct Counters {
    std::atomic<uint64_t> attached{};
    std::atomic<uint64_t> hits{};    // expert matrices that were in the pool when needed
    std::atomic<uint64_t> misses{};  // and those that had to be read
    std::atomic<uint64_t> evictions{};
    std::atomic<uint64_t> bytes_read{};
    std::atomic<uint64_t> bytes_streamed{};  // of those, read a layer ahead of a prompt
    std::atomic<uint64_t> bytes_uploaded{};  // from the pool to a GPU
    std::atomic<uint64_t> buffered_reads{};  // reads that went through the OS's cache
    std::atomic<uint64_t> dense_bytes{};
    std::atomic<uint64_t> dense_locked{};
    std::atomic<uint64_t> wait_nanoseconds{};
    std::atomic<uint64_t> expert_nanoseconds{};           // computing paged experts
    std::atomic<uint64_t> graph_nanoseconds{};            // in the CPU's graphs, all told
    std::atomic<uint64_t> nodes_taken[kOperatorKinds]{};  // by our operators
    std::atomic<uint64_t> nodes_left[kOperatorKinds]{};   // to the engine's
    std::atomic<uint64_t> operators_off{};  // a bit for each kind that failed its check
    std::atomic<uint64_t> failures{};
    char last_failure[952]{};
    std::atomic<uint64_t> files_unmapped{};  // as views.h explains
    char mapped_for[64]{};                   // what still needs a mapping that would have gone

    void note_mapped_for(const char* need) {
        std::snprintf(mapped_for, sizeof mapped_for, "%s", need);
    }
};

static_assert(std::atomic<uint64_t>::is_always_lock_free && sizeof(std::atomic<uint64_t>) == 8);

// Adds its own lifetime to a counter.
class Stopwatch {
public:
    explicit Stopwatch(std::atomic<uint64_t>& nanoseconds) : nanoseconds_(nanoseconds) {}
    ~Stopwatch() {
        const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start_;
        nanoseconds_ += static_cast<uint64_t>(taken.count());
    }

private:
    std::atomic<uint64_t>& nanoseconds_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace tightfit
