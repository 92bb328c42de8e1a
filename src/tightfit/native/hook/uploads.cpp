#include "uploads.h"

#include <utility>

#include "cache/feed.h"

namespace tightfit {
namespace {

// After a run of experts the engine sends a few bytes of the next, unused one, only so that a
// kernel that reads too far finds no NaN. Zeros do as well, and need no read.
constexpr std::byte kPadding[512]{};
constexpr size_t kMatricesPerBatch = 32;

}  // namespace

bool Uploads::defer(const Gpu& gpu, ggml::Tensor* to, const void* from, size_t offset,
                    size_t size) {
    std::lock_guard lock(experts_.mutex);
    // A copy of the tensor has each expert at the same offset as the original.
    const auto found = experts_.stack_at(reinterpret_cast<uintptr_t>(from) - offset);
    if (!found) return false;
    const Stack& stack = experts_.stack(*found);
    const size_t bytes = stack.matrix_bytes, padding = size % bytes;
    const bool within = offset + size <= bytes * static_cast<size_t>(stack.experts);
    if (!within || offset % bytes != 0 || padding > sizeof kPadding) return false;

    const size_t end = offset + size - padding;
    for (; offset < end; offset += bytes) {
        deferred_[gpu.backend].push_back({to, offset, *found, static_cast<int>(offset / bytes)});
    }
    if (padding) gpu.set_tensor(gpu.backend, to, kPadding, end, padding);
    return true;
}

void Uploads::flush(const Gpu& gpu) {
    std::lock_guard lock(experts_.mutex);
    const std::vector<Copy> copies = std::exchange(deferred_[gpu.backend], {});
    if (copies.empty()) return;
    ExpertCache& cache = experts_.cache();
    std::vector<Feed::Item> items;
    for (const Copy& copy : copies)
        items.push_back({cache.matrix(copy.stack, copy.expert), 0, 1, items.size()});

    // Nothing is ranked: a prompt uses nearly every expert, and how often is known only to the GPU.
    Feed feed(cache, std::move(items), Experts::kReadAhead);
    for (size_t count = 1; count > 0;) {
        const std::vector<Feed::Delivery>& batch = feed.next(0, kMatricesPerBatch);
        for (const Feed::Delivery& delivery : batch) {
            const Copy& copy = copies[delivery.tag];
            const size_t bytes = experts_.stack(copy.stack).matrix_bytes;
            gpu.set_tensor(gpu.backend, copy.to, delivery.data, copy.offset, bytes);
            counters_.bytes_uploaded += bytes;
        }
        count = batch.size();
        if (count > 0) gpu.synchronize(gpu.backend);  // before the slots are reused
    }
    note_progress(copies.back().stack, copies.size());
}

// Each of a layer's stacks goes to the GPU before a graph of its own.
void Uploads::note_progress(size_t stack, size_t experts_used) {
    const size_t layer = experts_.layer_of(stack);
    stacks_done_ = std::exchange(layer_, layer) == layer ? stacks_done_ + 1 : 1;
    if (stacks_done_ < experts_.stacks_in(layer)) return;
    stacks_done_ = 0;
    experts_.finish_layer(layer, experts_used, true);
}

}  // namespace tightfit
