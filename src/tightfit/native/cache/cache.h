// Keeps the most used expert matrices in a fixed pool, and reads the others when asked.
// It knows nothing of ggml. One thread at a time may call it; the reads run on its own threads.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "counters.h"
#include "file.h"
#include "pool.h"
#include "readers.h"

namespace tightfit {

// One tensor of a model file: the same matrix of every expert of a layer, one after another.
struct Stack {
    File* file;
    uint64_t offset;
    size_t matrix_bytes;
    int experts;
};

class ExpertCache {
public:
    using Matrix = uint32_t;

    ExpertCache(const std::vector<Stack>& stacks, size_t pool_bytes, int readers, Counters&);

    Matrix matrix(size_t stack, int expert) const;
    size_t bytes(Matrix matrix) const { return entries_[matrix].bytes; }
    // Whether it has a slot. Its bytes may still be on their way.
    bool cached(Matrix matrix) const { return entries_[matrix].slot != nullptr; }

    // A matrix's rank is the sum of its uses, each fading by half in kHalfLife tokens. Unlike LRU,
    // that survives a long prompt's sweep over all experts, and a pool smaller than one token's.
    static constexpr double kHalfLife = 64;
    double rank(Matrix matrix) const { return entries_[matrix].rank; }
    void note_use(Matrix, double weight);
    void advance_clock(double tokens) { now_ += tokens / kHalfLife; }

    // Holds the matrix in the pool, and starts reading it if it is not there. Returns false,
    // having done nothing, while all slots of its size are pinned.
    bool pin(Matrix);
    // Whether its read has ended.
    bool ready(Matrix) const;
    // The bytes of a pinned matrix, valid until unpin(). Throws if they could not be read.
    const std::byte* wait(Matrix);
    void unpin(Matrix);

    // Reads a matrix that will probably be pinned soon, and returns whether that took a slot.
    // Until end_stream(), it is evicted only when nothing else can be.
    bool stream(Matrix);
    void end_stream();

private:
    using Ranking = std::set<std::pair<double, Matrix>>;  // the next victim first

    // The slots of one size. All layers share them.
    struct SizeClass {
        std::vector<std::byte*> free;
        Ranking unpinned, streamed;
    };

    struct Entry {
        File* file;
        uint64_t offset;
        size_t bytes;
        SizeClass* size_class;
        double rank = -std::numeric_limits<double>::infinity();  // log2 of the sum
        std::byte* slot = nullptr;
        Ranking* listed_in = nullptr;  // while it has a slot and no pin
        int pins = 0;
        std::shared_ptr<Read> read{};  // until it is known to have succeeded
        bool guessed = false;          // the read began before anything needed it
    };

    void divide_pool(const std::vector<Stack>& stacks, size_t pool_bytes);
    void list(Matrix, Ranking*);
    bool take_slot(Entry&, bool from_stream);
    void drop(Matrix);
    void start_read(Entry&, Readers::Urgency);
    bool finish_read(Entry&);

    Counters& counters_;
    Pool pool_;
    std::map<size_t, SizeClass> size_classes_;  // by slot size
    std::vector<Matrix> first_of_stack_;
    std::vector<Entry> entries_;
    double now_ = 0;   // in half-lives
    Readers readers_;  // last, so that its threads end before the pool is freed
};

}  // namespace tightfit
