// Quantised weights times many inputs. Arithmetic sets the pace.
//
// A few rows at a time are unpacked into a panel, in which each row has a lane. Four bytes of an
// input then meet all those rows in one instruction, and no sum crosses lanes. It is what
// repacking does to a whole model, done in the core's cache instead.
#pragma once

#include "formats.h"

namespace tightfit::operators {
namespace {

constexpr size_t kSteps = kGroup / 4;
constexpr size_t kPanelVectors = 2;

// One group of columns, in 32-bit words.
template <size_t lanes, size_t parts>
struct PanelGroup {
    static constexpr size_t kRows = kPanelVectors * lanes;

    int32_t values[kSteps][kRows];
    int32_t scales[parts][kRows], offsets[parts][kRows];
};

// VNNI multiplies unsigned bytes of any size, so there all types of equal parts share one tile.
template <typename Isa, typename Format>
constexpr int kPanelLargest = Isa::kVnni ? 0 : Format::kLargest;

template <typename Isa, typename Format, typename Group>
INLINE void unpack_block(const std::byte* const (&blocks)[8], Group* groups, size_t lane) {
    constexpr bool shifted = Isa::kVnni && Format::kLargest == kSigned;
    constexpr size_t stride = sizeof(Group) / sizeof(int32_t);
    I8 rows[8];
    UNROLL for (size_t group = 0; group < 8; ++group) {
        UNROLL for (size_t i = 0; i < 8; ++i) {
            rows[i] = Format::values(blocks[i], group) ^ (shifted ? ~0x7f7f7f7f : 0);
        }
        store_transposed(rows, groups[group].values[0] + lane, Group::kRows);
    }
    I8 scales[Format::kParts][8], offsets[Format::kParts][8];
    for (size_t i = 0; i < 8; ++i) {
        const Factors factors = Format::factors(blocks[i]);
        UNROLL for (size_t part = 0; part < Format::kParts; ++part) {
            scales[part][i] = I8(factors.scales[part]);
            offsets[part][i] = I8(shifted ? factors.scales[part] * 128.0f : factors.offsets[part]);
        }
    }
    int32_t* words = reinterpret_cast<int32_t*>(groups) + lane;
    for (size_t part = 0; part < Format::kParts; ++part) {
        store_transposed(scales[part], words + (kSteps + part) * Group::kRows, stride);
        if (kPanelLargest<Isa, Format> == kSigned) continue;
        store_transposed(offsets[part], words + (kSteps + Format::kParts + part) * Group::kRows,
                         stride);
    }
}

// Past the strip's end, its last row is repeated.
template <typename Isa, typename Format, typename Group>
void unpack(const Strip& strip, size_t first_row, size_t first_column, size_t groups,
            Group* panel) {
    for (size_t lane = 0; lane < Group::kRows; lane += 8) {
        for (size_t group = 0; group < groups; group += 8) {
            const size_t offset = (first_column / kBlock + group / 8) * Format::kBytes;
            const std::byte* blocks[8];
            std::byte room[8][Format::kBytes];
            for (size_t i = 0; i < 8; ++i) {
                const size_t row = std::min(first_row + lane + i, strip.end_row - 1);
                blocks[i] = strip.weights + row * strip.row_bytes + offset;
                UNROLL for (size_t line = 0; line < Format::kBytes; line += 64) {
                    prefetch_to_l2(blocks[i], Group::kRows * strip.row_bytes + line);
                }
                if (groups - group < 8)
                    blocks[i] = padded<Format>(blocks[i], groups - group, room[i]);
            }
            unpack_block<Isa, Format>(blocks, panel + group, lane);
        }
    }
}

// How many of AVX2's 16-bit sums can be added before they could overflow.
constexpr size_t chain_length(int largest) {
    return largest == kSigned ? 1 : largest > 32 ? 2 : largest > 16 ? 4 : 8;
}

// The dot products of `steps` times four columns, for each input and each row of the panel.
template <typename Isa, int largest, size_t steps, size_t count>
INLINE void dot_steps(const int32_t* weights, const int8_t* const (&values)[count],
                      Ints<Isa::kLanes> (&sums)[count][kPanelVectors]) {
    using I = Ints<Isa::kLanes>;
    constexpr size_t chain = std::min(chain_length(largest), steps);
    [[maybe_unused]] I words[count][kPanelVectors];
    UNROLL for (size_t step = 0; step < steps; ++step) {
        UNROLL for (size_t i = 0; i < count; ++i) {
            const I input = splat<I>(load<int32_t>(values[i] + 4 * step));
            UNROLL for (size_t v = 0; v < kPanelVectors; ++v) {
                const I rows = load<I>(weights + (step * kPanelVectors + v) * Isa::kLanes);
                if constexpr (Isa::kVnni) {
                    sums[i][v] = Isa::dot_bytes(step ? sums[i][v] : I{}, rows, input);
                } else {
                    const I products = largest == kSigned ? multiply_signed_bytes(rows, input)
                                                          : multiply_bytes(rows, input);
                    words[i][v] = step % chain ? add_words(words[i][v], products) : products;
                    pin(words[i][v]);
                    if ((step + 1) % chain) continue;
                    sums[i][v] = (step < chain ? I{} : sums[i][v]) + widen_words(words[i][v]);
                    pin(sums[i][v]);
                }
            }
        }
    }
}

// Where a panel's results go.
struct Target {
    size_t first_row, rows;
    size_t first_block, groups;  // if the block is not 0, earlier columns have left their sums
};

template <typename Isa, int largest, size_t parts, size_t count>
void tile(const PanelGroup<Isa::kLanes, parts>* panel, const Pair* pairs, const Target& target) {
    using F = Floats<Isa::kLanes>;
    constexpr size_t lanes = Isa::kLanes, steps = kSteps / parts;
    const InputBlock* inputs[count];
    UNROLL for (size_t i = 0; i < count; ++i) {
        inputs[i] = static_cast<const InputBlock*>(pairs[i].input) + target.first_block;
    }
    F totals[count][kPanelVectors] = {};
    for (size_t index = 0; index < target.groups; ++index) {
        const auto& group = panel[index];
        const size_t block = index / 8, within = index % 8;
        UNROLL for (size_t part = 0; part < parts; ++part) {
            const int8_t* values[count];
            UNROLL for (size_t i = 0; i < count; ++i) {
                values[i] = inputs[i][block].values + within * kGroup + part * 4 * steps;
            }
            Ints<lanes> sums[count][kPanelVectors] = {};
            dot_steps<Isa, largest, steps>(group.values[part * steps], values, sums);
            UNROLL for (size_t i = 0; i < count; ++i) {
                const InputBlock& input = inputs[i][block];
                const F scale = splat<F>(input.scales[within]);
                const F sum = splat<F>((parts == 1 ? input.sums : input.half_sums[part])[within]);
                UNROLL for (size_t v = 0; v < kPanelVectors; ++v) {
                    F& total = totals[i][v];
                    const F scales = load<F>(group.scales[part] + v * lanes) * scale;
                    total = Isa::fma(convert<F>(sums[i][v]), scales, total);
                    if (largest != kSigned)
                        total = Isa::fma(-load<F>(group.offsets[part] + v * lanes), sum, total);
                }
            }
        }
    }
    UNROLL for (size_t i = 0; i < count; ++i) {
        float* output = pairs[i].output + target.first_row;
        float results[kPanelVectors * lanes];
        UNROLL for (size_t v = 0; v < kPanelVectors; ++v) store(results + v * lanes, totals[i][v]);
        if (target.rows == kPanelVectors * lanes && !target.first_block) {
            std::memcpy(output, results, sizeof results);
            continue;
        }
        for (size_t row = 0; row < target.rows; ++row)
            output[row] = results[row] + (target.first_block ? output[row] : 0);
    }
}

// Tiles of `count` inputs, and then one of those that are left.
template <typename Isa, int largest, size_t parts, size_t count>
void tiles(const PanelGroup<Isa::kLanes, parts>* panel, const Pair* pairs, size_t left,
           const Target& target) {
    for (; left >= count; left -= count, pairs += count)
        tile<Isa, largest, parts, count>(panel, pairs, target);
    if constexpr (count > 1) tiles<Isa, largest, parts, count - 1>(panel, pairs, left, target);
}

template <typename Isa, typename Format>
void gemm(const Strip& strip, std::byte* scratch) {
    using Group = PanelGroup<Isa::kLanes, Format::kParts>;
    static_assert(kPanelColumns / kGroup * sizeof(Group) <= kPanelBytes);
    constexpr int largest = kPanelLargest<Isa, Format>;
    // As many inputs as the registers hold sums for.
    constexpr bool sums_twice = largest > 16 && largest != kSigned;
    constexpr size_t count = Isa::kLanes == 16 ? 6 : sums_twice ? 3 : 4;
    auto* panel = reinterpret_cast<Group*>(scratch);
    for (size_t column = 0; column < strip.columns; column += kPanelColumns) {
        const size_t groups = std::min(kPanelColumns, strip.columns - column) / kGroup;
        for (size_t row = strip.first_row; row < strip.end_row; row += Group::kRows) {
            unpack<Isa, Format>(strip, row, column, groups, panel);
            const Target target{row, std::min(Group::kRows, strip.end_row - row), column / kBlock,
                                groups};
            tiles<Isa, largest, Format::kParts, count>(panel, strip.pairs, strip.pair_count,
                                                       target);
        }
    }
}

}  // namespace
}  // namespace tightfit::operators
