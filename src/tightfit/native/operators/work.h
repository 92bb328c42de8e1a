// What the operators share: handing out tasks to threads that are not ours, and scratch memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <thread>

namespace tightfit::operators {

// For waits of microseconds. It yields in the end, in case the awaited thread lost its core.
template <typename Condition>
void spin_until(Condition holds) {
    for (int spins = 0; !holds(); ++spins) {
        if (spins > 1000) std::this_thread::yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

// Numbered tasks, which go to whichever thread is free: first in long runs, at the end one by one.
// A slow core, or one that a reader has taken, then delays nobody.
class Tasks {
public:
    void reset(size_t count, size_t threads, size_t longest_run) {
        count_ = count;
        shares_ = 2 * threads;
        longest_run_ = longest_run;
        next_.store(0, std::memory_order_relaxed);
        done_.store(0, std::memory_order_relaxed);
    }

    // Calls `work(first, end)` until none is left.
    template <typename Work>
    void take(Work work) {
        size_t first = next_.load(std::memory_order_relaxed);
        while (first < count_) {
            const size_t run = std::clamp<size_t>((count_ - first) / shares_, 1, longest_run_);
            if (!next_.compare_exchange_weak(first, first + run, std::memory_order_relaxed))
                continue;
            work(first, first + run);
            done_.fetch_add(run, std::memory_order_release);
            first = next_.load(std::memory_order_relaxed);
        }
    }

    // Returns once the other threads have finished theirs too.
    void wait() const {
        spin_until([this] { return done_.load(std::memory_order_acquire) == count_; });
    }

private:
    size_t count_ = 0, shares_ = 1, longest_run_ = 1;
    alignas(64) std::atomic<size_t> next_{0};
    std::atomic<size_t> done_{0};
};

// Equal areas that start on a cache line. It only grows, so that decoding allocates nothing.
class Scratch {
public:
    void divide(size_t areas, size_t bytes) {
        lines_each_ = (bytes + sizeof(Line) - 1) / sizeof(Line);
        if (areas * lines_each_ <= capacity_) return;
        capacity_ = 0;
        lines_.reset();
        lines_.reset(new Line[areas * lines_each_]);
        capacity_ = areas * lines_each_;
    }

    template <typename Element = std::byte>
    Element* area(size_t index) const {
        return reinterpret_cast<Element*>(lines_.get() + index * lines_each_);
    }

private:
    struct alignas(64) Line {
        std::byte bytes[64];
    };

    std::unique_ptr<Line[]> lines_;
    size_t capacity_ = 0, lines_each_ = 0;
};

// One thread sets an operator up and calls plan(), which may throw. Then every thread calls run().
class Operator {
public:
    virtual void plan(size_t threads) = 0;
    virtual void run(size_t thread) = 0;

protected:
    ~Operator() = default;
};

}  // namespace tightfit::operators
