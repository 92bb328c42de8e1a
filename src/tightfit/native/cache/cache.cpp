#include "cache.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace tightfit {
namespace {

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
            entries_.push_back(
                {stack.file, offset, stack.matrix_bytes, &size_classes_[slot_size(stack)]});
        }
    }
}

// Each size gets one slot, and then room for the same share of its matrices.
void ExpertCache::divide_pool(const std::vector<Stack>& stacks, size_t pool_bytes) {
    std::map<size_t, size_t> matrices;
    for (const Stack& stack : stacks)
        matrices[slot_size(stack)] += static_cast<size_t>(stack.experts);
    size_t least = 0, rest = 0;
    for (auto [size, count] : matrices) {
        least += size;
        rest += size * (count - 1);
    }
    if (pool_bytes < least) {
        throw std::runtime_error("the expert cache needs at least " + std::to_string(least) +
                                 " bytes");
    }
    const size_t spare = pool_bytes - least;
    std::byte* next = pool_.data();
    for (auto [size, count] : matrices) {
        const size_t slots = spare >= rest ? count : 1 + (count - 1) * spare / rest;
        next += slots * size;
        // Taken from the back, so the pool fills upwards and touches no page early.
        for (size_t i = 1; i <= slots; ++i) size_classes_[size].free.push_back(next - i * size);
    }
}

ExpertCache::Matrix ExpertCache::matrix(size_t stack, int expert) const {
    return first_of_stack_[stack] + static_cast<Matrix>(expert);
}

void ExpertCache::note_use(Matrix matrix, double weight) {
    if (weight <= 0) return;  // its logarithm would make the rank NaN, which no set can order
    Entry& entry = entries_[matrix];
    Ranking* const ranking = entry.listed_in;
    list(matrix, nullptr);
    entry.rank = add_logs(entry.rank, now_ + std::log2(weight));
    list(matrix, ranking);
}

bool ExpertCache::pin(Matrix matrix) {
    Entry& entry = entries_[matrix];
    if (entry.slot) {
        const bool read_for_this = entry.listed_in == &entry.size_class->streamed || !ready(matrix);
        ++(read_for_this ? counters_.misses : counters_.hits);
        list(matrix, nullptr);
        if (!ready(matrix)) readers_.submit(entry.read, Readers::kNeeded);
    } else {
        if (!take_slot(entry, true)) return false;
        ++counters_.misses;
        start_read(entry, Readers::kNeeded);
    }
    ++entry.pins;
    return true;
}

bool ExpertCache::ready(Matrix matrix) const {
    const Entry& entry = entries_[matrix];
    return !entry.read || entry.read->done();
}

const std::byte* ExpertCache::wait(Matrix matrix) {
    Entry& entry = entries_[matrix];
    // A guess may have failed long ago, for a reason that has passed.
    if (!finish_read(entry) && entry.guessed) start_read(entry, Readers::kNeeded);
    if (!finish_read(entry)) throw std::runtime_error(entry.read->wait());
    return entry.slot + entry.offset % kSector;
}

void ExpertCache::unpin(Matrix matrix) {
    Entry& entry = entries_[matrix];
    if (--entry.pins > 0) return;
    if (finish_read(entry)) {
        list(matrix, &entry.size_class->unpinned);
    } else {
        drop(matrix);
    }
}

bool ExpertCache::stream(Matrix matrix) {
    Entry& entry = entries_[matrix];
    if (entry.slot || !take_slot(entry, false)) return false;
    list(matrix, &entry.size_class->streamed);
    start_read(entry, Readers::kSoon);
    return true;
}

void ExpertCache::end_stream() {
    for (auto& [size, size_class] : size_classes_) {
        while (!size_class.streamed.empty()) {
            const Matrix matrix = size_class.streamed.begin()->second;
            if (entries_[matrix].read->cancel()) {
                entries_[matrix].read.reset();
                drop(matrix);
            } else {
                list(matrix, &size_class.unpinned);
            }
        }
    }
}

void ExpertCache::list(Matrix matrix, Ranking* ranking) {
    Entry& entry = entries_[matrix];
    if (entry.listed_in) entry.listed_in->erase({entry.rank, matrix});
    if (ranking) ranking->emplace(entry.rank, matrix);
    entry.listed_in = ranking;
}

bool ExpertCache::take_slot(Entry& entry, bool from_stream) {
    SizeClass& size_class = *entry.size_class;
    if (size_class.free.empty()) {
        const Ranking& victims =
            size_class.unpinned.empty() && from_stream ? size_class.streamed : size_class.unpinned;
        if (victims.empty()) return false;
        drop(victims.begin()->second);
        ++counters_.evictions;
    }
    entry.slot = size_class.free.back();
    size_class.free.pop_back();
    return true;
}

void ExpertCache::drop(Matrix matrix) {
    Entry& entry = entries_[matrix];
    // A slot must not change hands while a reader writes to it.
    if (entry.read && !entry.read->cancel()) finish_read(entry);
    entry.read.reset();
    list(matrix, nullptr);
    entry.size_class->free.push_back(std::exchange(entry.slot, nullptr));
}

void ExpertCache::start_read(Entry& entry, Readers::Urgency urgency) {
    entry.guessed = urgency != Readers::kNeeded;
    entry.read = std::make_shared<Read>([this, urgency, file = entry.file, offset = entry.offset,
                                         bytes = entry.bytes, slot = entry.slot] {
        file->read(offset, bytes, slot);
        counters_.bytes_read += bytes;
        if (urgency == Readers::kSoon) counters_.bytes_streamed += bytes;
        if (file->buffered()) ++counters_.buffered_reads;
    });
    readers_.submit(entry.read, urgency);
}

// Whether the slot holds the matrix.
bool ExpertCache::finish_read(Entry& entry) {
    if (!entry.read) return true;
    const Stopwatch waiting(counters_.wait_nanoseconds);
    if (entry.read->wait().empty()) entry.read.reset();
    return !entry.read;
}

}  // namespace tightfit
