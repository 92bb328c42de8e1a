// Brings a list of matrices through the cache, however few of them fit in it at once.
#pragma once

#include <cstddef>
#include <vector>

#include "cache.h"

namespace tightfit {

// The list is divided into stages. A stage's matrices are handed out in whatever order they
// become ready, the cached ones filling the waits, while reads for the rest and later stages go on.
class Feed {
public:
    struct Item {
        ExpertCache::Matrix matrix;
        size_t stage;
        size_t cost;  // how much of a batch it fills
        size_t tag;   // the caller's own
    };

    struct Delivery {
        size_t tag;
        const std::byte* data;
    };

    // Starts reading. `read_ahead` bounds the bytes read but not yet used, and so what a long
    // prompt can evict.
    Feed(ExpertCache&, std::vector<Item> items, size_t read_ahead);
    ~Feed();
    Feed(const Feed&) = delete;
    Feed& operator=(const Feed&) = delete;

    // Whether any matrix has had to be read so far, and is still to be used.
    bool reading() const { return bytes_ahead_ > 0; }

    // Ready matrices of `stage`, up to `most_cost` but at least one; none once it is finished.
    // They stay valid until the next call. Stages must be finished in order.
    const std::vector<Delivery>& next(size_t stage, size_t most_cost);

private:
    struct Pinned {
        Item item;
        size_t bytes_read;
    };

    void pin_ahead();
    void release(std::vector<Pinned>&);

    ExpertCache& cache_;
    std::vector<Item> items_;
    size_t read_ahead_;
    size_t next_to_pin_ = 0;
    size_t bytes_ahead_ = 0;
    std::vector<Pinned> waiting_, delivered_;
    std::vector<Delivery> batch_;
};

}  // namespace tightfit
