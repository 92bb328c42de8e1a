// The innermost loops, of which there is one table for each instruction set.
//
// Nothing in this folder knows ggml's structs. A kernel allocates nothing, and its result depends
// neither on where its weights lie nor on the number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tightfit::operators {

// As GGUF numbers them.
enum class Type {
    kF32 = 0,
    kF16 = 1,
    kQ4_0 = 2,
    kQ5_0 = 6,
    kQ8_0 = 8,
    kQ2_K = 10,
    kQ3_K = 11,
    kQ4_K = 12,
    kQ5_K = 13,
    kQ6_K = 14,
    kIQ4_NL = 20,
    kIQ4_XS = 23,
    kMXFP4 = 39,
};

constexpr size_t divide_up(size_t size, size_t step) { return (size + step - 1) / step; }

// Matrices.

constexpr size_t kGroup = 32;   // values that share a scale
constexpr size_t kBlock = 256;  // values that a kernel takes at a time
constexpr size_t kStripRows = 32;
constexpr size_t kPanelColumns = 4096;
// A strip's weights as bytes, and up to half as much again for their scales.
constexpr size_t kPanelBytes = kStripRows * kPanelColumns * 3 / 2;

// A block of an input row, quantised. The last one is padded with zeros.
struct InputBlock {
    int8_t values[kBlock];
    float scales[kBlock / kGroup];
    float sums[kBlock / kGroup];          // of each group's values, scaled
    float half_sums[2][kBlock / kGroup];  // the same for its first and its second half
};

// An input row, in the form that the weights' type takes, and where its products go.
struct Pair {
    const void* input;
    float* output;
};

// Some rows of a matrix, each to be multiplied with the input of every pair.
struct Strip {
    const std::byte* weights;  // row 0
    size_t row_bytes, columns;
    size_t first_row, end_row;
    const Pair* pairs;
    size_t pair_count;
};

using Multiply = void (*)(const Strip&, std::byte* panel);

// Attention.

constexpr size_t kTileCells = 64;
constexpr size_t kMostQueries = 128;

// Rows of a tensor, by their strides in bytes.
struct Rows {
    const std::byte* data;
    size_t row, head, stream;

    const std::byte* at(size_t row_index, size_t head_index, size_t stream_index) const {
        return data + row_index * row + head_index * head + stream_index * stream;
    }
};

struct AttentionInputs {
    size_t streams, tokens, heads, kv_heads;
    size_t depth;  // in cells of the cache
    size_t key_width, value_width;
    Type key_type, value_type;
    Rows queries, keys, values;
    Rows mask;              // f16, a row for each token; may be absent
    const int32_t* cells;   // if present, each stream's rows of the cache; negative for none
    const float* sinks;     // if present, one for each head
    float scale, soft_cap;  // a cap of 0 is none
    float* output;          // by stream, token and head

    // The heads that share a KV head. Its queries are numbered by token, and then by those.
    size_t group() const { return heads / kv_heads; }
};

struct AttentionPart {
    size_t stream;
    size_t first_kv_head, kv_heads;
    size_t first_query, queries;
    size_t first_cell, end_cell;
};

// For each KV head and query, a part gives these two numbers and then its weighted sum of values.
enum { kLargestScore, kWeightSum, kPartialHeader };  // scores are powers of 2

using Attend = void (*)(const AttentionInputs&, const AttentionPart&, std::byte* scratch,
                        float* partial);

// Rows of the widened values lie this far apart, so that a column does not fill one set of L1.
constexpr size_t padded_width(size_t width) { return width + 16; }

// The 32-bit words that a query takes in the scratch.
constexpr size_t query_words(const AttentionInputs& inputs) {
    return 3 + inputs.key_width / 2 + inputs.value_width + kTileCells;
}

constexpr size_t attention_scratch_bytes(const AttentionInputs& inputs, size_t kv_heads,
                                         size_t queries) {
    const size_t tile = kTileCells * padded_width(inputs.key_width + inputs.value_width) / 2;
    return 4 * (tile + kv_heads * divide_up(queries, 16) * 16 * query_words(inputs));
}

// The gated delta rule, which is a recurrent layer's step.

struct DeltaInputs {
    size_t streams, tokens, heads, query_heads, key_heads, width;
    Rows queries, keys, values, gates, betas;
    const float* state;  // by stream, head, value and key; may be one of the new states
    float* output;       // by stream, token and head
    float* new_states;   // after the last token, then after the one before, and so on
    size_t states_kept, state_stride;
};

constexpr size_t kDeltaRows = 32;  // of a head's state, which are independent of the others

using DeltaRule = void (*)(const DeltaInputs&, size_t stream, size_t head, size_t first_row);

struct Kernels {
    void (*quantize)(const float* row, size_t columns, InputBlock*);
    Multiply (*multiply)(Type);  // null for a type without a kernel
    Attend attend;
    DeltaRule delta_rule;
};

// As library.py numbers them.
enum class Level { kNone, kAvx2, kAvxVnni, kAvx512Vnni };

// Null unless this CPU and its OS can run them.
const Kernels* kernels_at(Level);

}  // namespace tightfit::operators
