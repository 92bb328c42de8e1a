// The weights that every token needs, in the process's own memory.
//
// In the OS's cache, any program that reads a large file could push them out. Here only swap can,
// and not even that where the system lets us lock them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "counters.h"
#include "file.h"
#include "pool.h"
#include "readers.h"

namespace tightfit {

// A tensor's place in a model file.
struct Extent {
    std::string name;
    File* file;
    uint64_t offset;
    size_t bytes;
};

class DenseWeights {
public:
    // Starts reading them, while the engine is still busy with its vocabulary.
    DenseWeights(const std::vector<Extent>&, int readers, Counters&);

    // Waits for the copy of a tensor. Null if `file` has none like it, or it could not be read.
    std::byte* find(const File& file, std::string_view name, size_t bytes);

    // Waits for the rest, ends the readers and locks the memory if it may.
    void settle();

private:
    struct Copy {
        const File* file;
        std::byte* data;
        size_t bytes;
        std::vector<std::shared_ptr<Read>> reads;
    };

    Counters& counters_;
    Pool pool_;
    std::map<std::string, Copy, std::less<>> copies_;
    std::optional<Readers> readers_;  // last, so that its threads end before the pool is freed
};

}  // namespace tightfit
