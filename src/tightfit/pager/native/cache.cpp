#include "cache.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <stdexcept>

namespace tightfit {
namespace {

using Clock = std::chrono::steady_clock;

// A matrix may start anywhere within its first sector.
size_t slot_size(const Stack& stack) { return round_up(stack.matrix_bytes, kSector) + kSector; }

// log2(2^a + 2^b). Ranks grow with the clock instead of decaying, so they are kept as logarithms.
double add_logs(double a, double b) {
    return std::max(a, b) + std::log2(1 + std::exp2(-std::abs(a - b)));
}

}  // namespace

ExpertCache::ExpertCache(const std::vector<Stack>& stacks, size_t pool_bytes, int readers,
                         Counters& counters)
    : counters_(counters), pool_(pool_bytes), readers_(readers) {
    divide_pool(stacks, pool_bytes);
    for (const Stack& stack : stacks) {
        first_of_stack_.push_back(static_cast<Matrix>(entries_.size()));
        for (int expert = 0; expert < stack.experts; ++expert) {
            uint64_t offset = stack.offset + static_cast<uint64_t>(expert) * stack.matrix_bytes;
            entries_.push_back({stack.file, offset, stack.matrix_bytes, &shelves_[slot_size(stack)]});
        }
    }
}

// Each size gets one slot, and then room for the same share of its matrices.
void ExpertCache::divide_pool(const std::vector<Stack>& stacks, size_t pool_bytes) {
    std::map<size_t, size_t> matrices;
    for (const Stack& stack : stacks) matrices[slot_size(stack)] += static_cast<size_t>(stack.experts);
    size_t least = 0, rest = 0;
    for (auto [size, count] : matrices) {
        least += size;
        rest += size * (count - 1);
    }
    if (pool_bytes < least) {
        throw std::runtime_error("the expert cache needs at least " + std::to_string(least) + " bytes");
    }
    const size_t spare = pool_bytes - least;
    std::byte* next = pool_.data();
    for (auto [size, count] : matrices) {
        const size_t slots = spare >= rest ? count : 1 + (count - 1) * spare / rest;
        next += slots * size;
        // Taken from the back, so the pool fills upwards and touches no page early.
        for (size_t i = 1; i <= slots; ++i) shelves_[size].free.push_back(next - i * size);
    }
}

ExpertCache::Matrix ExpertCache::matrix(size_t stack, int expert) const {
    return first_of_stack_[stack] + static_cast<Matrix>(expert);
}

void ExpertCache::note_use(Matrix matrix, double weight) {
    Entry& entry = entries_[matrix];
    const bool listed = entry.shelf->unpinned.erase({entry.rank, matrix}) > 0;
    entry.rank = add_logs(entry.rank, now_ + std::log2(weight));
    if (listed) entry.shelf->unpinned.emplace(entry.rank, matrix);
}

bool ExpertCache::pin(Matrix matrix) {
    Entry& entry = entries_[matrix];
    if (entry.slot) {
        entry.shelf->unpinned.erase({entry.rank, matrix});
        ++counters_.hits;
    } else {
        entry.slot = take_slot(*entry.shelf);
        if (!entry.slot) return false;
        ++counters_.misses;
        entry.reading = readers_.submit(
            [this, file = entry.file, offset = entry.offset, bytes = entry.bytes, slot = entry.slot] {
                file->read(offset, bytes, slot);
                counters_.bytes_read += bytes;
                if (file->buffered()) ++counters_.buffered_reads;
            });
    }
    ++entry.pins;
    return true;
}

std::byte* ExpertCache::take_slot(Shelf& shelf) {
    if (!shelf.free.empty()) {
        std::byte* slot = shelf.free.back();
        shelf.free.pop_back();
        return slot;
    }
    if (shelf.unpinned.empty()) return nullptr;
    Entry& victim = entries_[shelf.unpinned.begin()->second];
    shelf.unpinned.erase(shelf.unpinned.begin());
    ++counters_.evictions;
    return std::exchange(victim.slot, nullptr);
}

bool ExpertCache::ready(Matrix matrix) const {
    const std::future<void>& reading = entries_[matrix].reading;
    return !reading.valid() || reading.wait_for(Clock::duration::zero()) == std::future_status::ready;
}

const std::byte* ExpertCache::wait(Matrix matrix) {
    Entry& entry = entries_[matrix];
    finish_read(entry);
    if (!entry.failure.empty()) throw std::runtime_error(entry.failure);
    return entry.slot + entry.offset % kSector;
}

void ExpertCache::unpin(Matrix matrix) {
    Entry& entry = entries_[matrix];
    if (--entry.pins > 0) return;
    finish_read(entry);  // a slot must not change hands while a reader writes to it
    if (entry.failure.empty()) {
        entry.shelf->unpinned.emplace(entry.rank, matrix);
    } else {
        entry.failure.clear();
        entry.shelf->free.push_back(std::exchange(entry.slot, nullptr));
    }
}

void ExpertCache::finish_read(Entry& entry) {
    if (!entry.reading.valid()) return;
    const Clock::time_point start = Clock::now();
    try {
        entry.reading.get();
    } catch (const std::exception& error) {
        entry.failure = error.what();
    }
    const std::chrono::nanoseconds waited = Clock::now() - start;
    counters_.wait_nanoseconds += static_cast<uint64_t>(waited.count());
}

}  // namespace tightfit
