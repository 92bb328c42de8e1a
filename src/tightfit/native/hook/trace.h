// Writes down the routing, for benchmarks/replay.py, to the file that TIGHTFIT_PAGER_TRACE names.
//
// A record is four 32-bit numbers (layer, tokens, choices, width), the chosen experts of each
// token, and then the last token's input to the experts: `width` floats.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <fstream>

#include "ggml.h"

namespace tightfit {

class Trace {
public:
    Trace() {
        if (const char* path = std::getenv("TIGHTFIT_PAGER_TRACE"))
            file_.open(path, std::ios::binary);
    }

    void record(size_t layer, const ggml::Tensor& node) {
        const ggml::Tensor &input = *node.src[1], &ids = *node.src[2];
        if (!file_.is_open() || ids.ne[1] == 0) return;
        for (int64_t number : {static_cast<int64_t>(layer), ids.ne[1], ids.ne[0], input.ne[0]}) {
            const auto narrow = static_cast<int32_t>(number);
            write(&narrow, 0, 1);
        }
        const auto tokens = static_cast<size_t>(ids.ne[1]);
        for (size_t token = 0; token < tokens; ++token)
            write(ids.data, token * ids.nb[1], ids.ne[0]);
        write(input.data, (tokens - 1) * input.nb[2], input.ne[0]);
        file_.flush();  // the engine ends by being killed
    }

private:
    void write(const void* data, size_t offset, int64_t words) {
        file_.write(static_cast<const char*>(data) + offset, 4 * words);
    }

    std::ofstream file_;
};

}  // namespace tightfit
