// Flash attention, a tile of cells at a time.
//
// Each query has a lane, and all those of a KV head go through a tile together. So a row of the
// cache is read and widened once for all of them, and the softmax never crosses lanes.
#pragma once

#include "widen.h"

namespace tightfit::operators {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr float kLowestScore = -1e30f;  // finite, so that a masked score minus it is no NaN
constexpr uint16_t kMasked = 0xfc00;    // minus infinity
// Queries and weights are scaled to at most this sum. Times kLargestWord, it fits in 32 bits.
constexpr float kLargestSum = 262'000;

enum class Mask : uint8_t { kOpen, kClosed, kMixed };

// A tile's keys, and later its values, widened.
struct Tile {
    size_t first_cell, cells;
    int32_t* words;  // keys by cell, two numbers to a word; values by pair of cells
    float scales[kTileCells];
    Mask masks[kMostQueries + 1];  // by token, from the part's first
};

// What a bundle of queries keeps from tile to tile. Each array has a number for each lane.
struct Bundle {
    Bundle(const AttentionInputs& inputs, float* room, size_t first, size_t count, size_t lanes)
        : first_query(first),
          queries(count),
          scale(room),
          largest(scale + lanes),
          weight_sum(largest + lanes),
          scores(weight_sum + lanes),
          sums(scores + kTileCells * lanes),
          words(reinterpret_cast<int32_t*>(sums + inputs.value_width * lanes)) {}

    size_t first_query, queries;
    float *scale, *largest, *weight_sum;
    float* scores;   // by cell; they become the weights
    float* sums;     // by number of a value
    int32_t* words;  // the queries
};

// sums[row] = the sum over the steps of a[row][step] * b[step], where `a` is broadcast.
template <typename Isa, size_t lanes, size_t vectors, size_t rows>
INLINE void word_tile(const int32_t* a, size_t a_row, size_t a_step, const int32_t* b, size_t steps,
                      Ints<lanes> (&sums)[rows][vectors]) {
    using I = Ints<lanes>;
    for (size_t first = 0; first < steps; first += 4) {
        UNROLL for (size_t step = 0; step < 4; ++step, a += a_step, b += vectors * lanes) {
            UNROLL for (size_t row = 0; row < rows; ++row) {
                const I word = splat<I>(load<int32_t>(a + row * a_row));
                UNROLL for (size_t v = 0; v < vectors; ++v) {
                    sums[row][v] = Isa::dot_words(sums[row][v], word, load<I>(b + v * lanes));
                }
            }
        }
    }
}

template <typename Isa, size_t lanes, size_t vectors>
struct Steps {
    using F = Floats<lanes>;
    using I = Ints<lanes>;
    static constexpr size_t kLanes = lanes * vectors;
    static constexpr size_t kRows = lanes == 16 ? 8 : 8 / vectors;

    static void score(const AttentionInputs& inputs, const Tile& tile, const Bundle& bundle) {
        const size_t steps = inputs.key_width / 2;
        for (size_t cell = 0; cell < kTileCells; cell += kRows) {
            I sums[kRows][vectors] = {};
            word_tile<Isa, lanes>(tile.words + cell * steps, steps, 1, bundle.words, steps, sums);
            UNROLL for (size_t row = 0; row < kRows; ++row) {
                UNROLL for (size_t v = 0; v < vectors; ++v) {
                    const F scale = load<F>(bundle.scale + v * lanes) * tile.scales[cell + row];
                    store(bundle.scores + (cell + row) * kLanes + v * lanes,
                          convert<F>(sums[row][v]) * scale);
                }
            }
        }
        if (inputs.soft_cap != 0) cap(bundle.scores, inputs.soft_cap * kLog2E);
    }

    // limit * tanh(score / limit)
    static void cap(float* scores, float limit) {
        for (float* at = scores; at != scores + kTileCells * kLanes; at += lanes) {
            const F x = load<F>(at) * (2 * kLog2E / limit);
            const F decay = power_of_2<Isa, lanes>(x > 0.0f ? -x : x);
            const F capped = limit * (1.0f - decay) / (1.0f + decay);
            store(at, x > 0.0f ? capped : -capped);
        }
    }

    static void add_values(const AttentionInputs& inputs, const Tile& tile, const Bundle& bundle) {
        alignas(64) int32_t weights[kTileCells / 2 * kLanes];
        F fade[vectors], scale[vectors];
        for (size_t v = 0; v < vectors; ++v)
            weigh(tile, bundle, v * lanes, weights, fade[v], scale[v]);
        for (size_t number = 0; number < inputs.value_width; number += kRows) {
            I sums[kRows][vectors] = {};
            word_tile<Isa, lanes>(tile.words + number, 1, padded_width(inputs.value_width), weights,
                                  kTileCells / 2, sums);
            UNROLL for (size_t row = 0; row < kRows; ++row) {
                UNROLL for (size_t v = 0; v < vectors; ++v) {
                    float* at = bundle.sums + (number + row) * kLanes + v * lanes;
                    store(at, Isa::fma(convert<F>(sums[row][v]), scale[v], load<F>(at) * fade[v]));
                }
            }
        }
    }

    // The softmax's step. Gives the weights as words, times their values' scales; the scale of
    // those words; and by how much the earlier tiles fade beside this one.
    static INLINE void weigh(const Tile& tile, const Bundle& bundle, size_t lane, int32_t* words,
                             F& fade, F& scale) {
        float* const scores = bundle.scores + lane;
        const F before = load<F>(bundle.largest + lane);
        F largest = before;
        for (size_t cell = 0; cell < kTileCells; ++cell)
            largest = larger(load<F>(scores + cell * kLanes), largest);
        fade = power_of_2<Isa, lanes>(before - largest);

        F weight_sum = {}, scaled_sum = {}, most = {};
        for (size_t cell = 0; cell < kTileCells; ++cell) {
            const F weight = power_of_2<Isa, lanes>(load<F>(scores + cell * kLanes) - largest);
            // A masked cell may hold anything, infinities too.
            const F scaled = weight == 0.0f ? F{} : weight * tile.scales[cell];
            store(scores + cell * kLanes, scaled);
            weight_sum += weight;
            scaled_sum += scaled;
            most = larger(most, scaled);
        }
        store(bundle.largest + lane, largest);
        store(bundle.weight_sum + lane,
              Isa::fma(load<F>(bundle.weight_sum + lane), fade, weight_sum));

        scale = larger(most * (1 / 32'000.0f), scaled_sum * (1 / kLargestSum));
        const F inverse = scale > 0.0f ? 1.0f / scale : F{}, half = splat<F>(0.5f);
        for (size_t cell = 0; cell < kTileCells; cell += 2) {
            const I first = convert<I>(Isa::fma(load<F>(scores + cell * kLanes), inverse, half));
            const I next =
                convert<I>(Isa::fma(load<F>(scores + (cell + 1) * kLanes), inverse, half));
            store(words + cell / 2 * kLanes + lane, first | next << 16);
        }
    }
};

template <typename Isa>
class Attender {
public:
    Attender(const AttentionInputs& inputs, const AttentionPart& part, std::byte* scratch)
        : inputs_(inputs),
          part_(part),
          first_token_(part.first_query / inputs.group()),
          room_(reinterpret_cast<float*>(scratch)),
          head_words_(divide_up(part.queries, 16) * 16 * query_words(inputs)) {
        tile_.words = reinterpret_cast<int32_t*>(room_ + part.kv_heads * head_words_);
    }

    void run(float* partial) {
        for (size_t head = 0; head < part_.kv_heads; ++head) start(head);
        for (size_t cell = part_.first_cell; cell < part_.end_cell; cell += kTileCells) {
            tile_.first_cell = cell;
            tile_.cells = std::min(kTileCells, part_.end_cell - cell);
            read_masks();
            if (mask_of(0, part_.queries) == Mask::kClosed) continue;
            for (size_t head = 0; head < part_.kv_heads; ++head) {
                widen_keys(head);
                for_each_bundle<false>(head);
                widen_values(head);
                for_each_bundle<true>(head);
            }
        }
        for (size_t head = 0; head < part_.kv_heads; ++head) partial = finish(head, partial);
    }

private:
    static constexpr size_t kWidest = 2 * Isa::kLanes;

    // All bundles but the last are of the widest kind.
    size_t lanes_from(size_t first) const {
        const size_t left = part_.queries - first;
        return left <= 8 ? 8 : left <= 16 ? 16 : kWidest;
    }

    Bundle bundle_at(size_t head, size_t first) const {
        const size_t lanes = lanes_from(first);
        return {inputs_, room_ + head * head_words_ + first * query_words(inputs_), first,
                std::min(lanes, part_.queries - first), lanes};
    }

    size_t token_of(size_t query) const { return (part_.first_query + query) / inputs_.group(); }

    void start(size_t head) {
        std::memset(room_ + head * head_words_, 0, head_words_ * sizeof(float));
        for (size_t first = 0; first < part_.queries; first += kWidest) {
            const Bundle bundle = bundle_at(head, first);
            const size_t lanes = lanes_from(first), group = inputs_.group();
            std::fill_n(bundle.largest, lanes, kLowestScore);
            for (size_t lane = 0; lane < bundle.queries; ++lane) {
                const size_t query = part_.first_query + first + lane;
                const std::byte* row = inputs_.queries.at(
                    query / group, (part_.first_kv_head + head) * group + query % group,
                    part_.stream);
                bundle.scale[lane] = widen_query(row, bundle.words + lane, lanes);
            }
        }
    }

    float widen_query(const std::byte* row, int32_t* words, size_t stride) const {
        F8 sum = {}, most = {};
        for (size_t i = 0; i < inputs_.key_width; i += 8) {
            sum += absolute(load<F8>(row + 4 * i));
            most = larger(most, absolute(load<F8>(row + 4 * i)));
        }
        const float scale = std::max(sum_of(sum) / kLargestSum, largest_of(most) / 32'000);
        const float inverse = scale > 1e-30f ? 1 / scale : 0;
        for (size_t i = 0; i < inputs_.key_width; i += 16) {
            const I8 pairs = I8(round_to_words(load<F8>(row + 4 * i) * inverse,
                                               load<F8>(row + 4 * i + 32) * inverse));
            UNROLL for (size_t pair = 0; pair < 8; ++pair) words[(i / 2 + pair) * stride] =
                pairs[pair];
        }
        return scale * inputs_.scale * kLog2E;
    }

    const std::byte* mask_row(size_t token) const {
        return inputs_.mask.at(token, 0, part_.stream) + 2 * tile_.first_cell;
    }

    void read_masks() {
        for (size_t token = first_token_; token <= token_of(part_.queries - 1); ++token) {
            Mask& mask = tile_.masks[token - first_token_];
            mask = tile_.cells == kTileCells ? Mask::kOpen : Mask::kMixed;
            if (!inputs_.mask.data || mask == Mask::kMixed) continue;
            Bytes any = {}, any_open = {};
            UNROLL for (size_t at = 0; at < 2 * kTileCells; at += sizeof(Bytes)) {
                any |= load<Bytes>(mask_row(token) + at);
                any_open |= load<Bytes>(mask_row(token) + at) ^ _mm256_set1_epi16(int16_t(kMasked));
            }
            if (!_mm256_testz_si256(any, any))
                mask = _mm256_testz_si256(any_open, any_open) ? Mask::kClosed : Mask::kMixed;
        }
    }

    Mask mask_of(size_t first_query, size_t queries) const {
        const size_t first = token_of(first_query) - first_token_;
        const size_t last = token_of(first_query + queries - 1) - first_token_;
        for (size_t token = first + 1; token <= last; ++token) {
            if (tile_.masks[token] != tile_.masks[first]) return Mask::kMixed;
        }
        return tile_.masks[first];
    }

    void apply_mask(const Bundle& bundle, size_t lanes) const {
        for (size_t lane = 0; lane < bundle.queries; ++lane) {
            const size_t token = token_of(bundle.first_query + lane);
            if (tile_.masks[token - first_token_] == Mask::kOpen) continue;
            const std::byte* row = inputs_.mask.data ? mask_row(token) : nullptr;
            for (size_t cell = 0; cell < kTileCells; ++cell) {
                const uint16_t bias = cell >= tile_.cells ? kMasked
                                      : row               ? load<uint16_t>(row + 2 * cell)
                                                          : uint16_t{0};
                float& score = bundle.scores[cell * lanes + lane];
                if (bias) score = bias == kMasked ? -INFINITY : score + _cvtsh_ss(bias) * kLog2E;
            }
        }
    }

    // Cells past the tile's end, and those without a row, are masked. Any row does for them.
    size_t cache_row(size_t cell) const {
        const size_t index = tile_.first_cell + std::min(cell, tile_.cells - 1);
        if (!inputs_.cells) return index;
        return static_cast<size_t>(
            std::max(inputs_.cells[part_.stream * inputs_.depth + index], 0));
    }

    // Also starts fetching the same row of the next tile.
    INLINE float widen(const Rows& cache, Type type, size_t width, size_t head, size_t cell,
                       int16_t* words) const {
        const std::byte* row = cache.at(cache_row(cell), part_.first_kv_head + head, part_.stream);
        const size_t bytes = cache_row_bytes(type, width);
        for (size_t line = 0; line < bytes + 63; line += 64)
            prefetch_to_l2(row, kTileCells * cache.row + line);
        return widener(type)(row, width, words);
    }

    void widen_keys(size_t head) {
        const size_t width = inputs_.key_width;
        for (size_t cell = 0; cell < kTileCells; ++cell) {
            int16_t* words = reinterpret_cast<int16_t*>(tile_.words) + cell * width;
            tile_.scales[cell] = widen(inputs_.keys, inputs_.key_type, width, head, cell, words);
        }
    }

    void widen_values(size_t head) {
        const size_t width = inputs_.value_width;
        int32_t* pairs = tile_.words;
        auto* rows = reinterpret_cast<int16_t*>(pairs + kTileCells / 2 * padded_width(width));
        for (size_t cell = 0; cell < kTileCells; cell += 2, pairs += padded_width(width)) {
            for (size_t i = 0; i < 2; ++i) {
                tile_.scales[cell + i] = widen(inputs_.values, inputs_.value_type, width, head,
                                               cell + i, rows + i * width);
            }
            for (size_t i = 0; i < width; i += 16) {
                const Bytes first = load<Bytes>(rows + i), second = load<Bytes>(rows + width + i);
                const Bytes low = _mm256_unpacklo_epi16(first, second);
                const Bytes high = _mm256_unpackhi_epi16(first, second);
                store(pairs + i, low_halves(low, high));
                store(pairs + i + 8, high_halves(low, high));
            }
        }
    }

    template <bool has_values>
    void for_each_bundle(size_t head) {
        for (size_t first = 0; first < part_.queries; first += kWidest) {
            const Bundle bundle = bundle_at(head, first);
            const size_t lanes = lanes_from(first);
            if (lanes == 8) {
                step<Steps<Isa, 8, 1>, has_values>(bundle);
            } else if (lanes == kWidest) {
                step<Steps<Isa, Isa::kLanes, 2>, has_values>(bundle);
            } else {
                step<Steps<Isa, Isa::kLanes, 1>, has_values>(bundle);
            }
        }
    }

    template <typename Kind, bool has_values>
    void step(const Bundle& bundle) {
        const Mask mask = mask_of(bundle.first_query, bundle.queries);
        if (mask == Mask::kClosed) return;
        if (has_values) return Kind::add_values(inputs_, tile_, bundle);
        Kind::score(inputs_, tile_, bundle);
        if (mask == Mask::kMixed) apply_mask(bundle, Kind::kLanes);
    }

    float* finish(size_t head, float* partial) const {
        for (size_t first = 0; first < part_.queries; first += kWidest) {
            const Bundle bundle = bundle_at(head, first);
            const size_t lanes = lanes_from(first);
            for (size_t lane = 0; lane < bundle.queries; ++lane) {
                partial[kLargestScore] = bundle.largest[lane];
                partial[kWeightSum] = bundle.weight_sum[lane];
                partial += kPartialHeader;
                for (size_t i = 0; i < inputs_.value_width; ++i)
                    *partial++ = bundle.sums[i * lanes + lane];
            }
        }
        return partial;
    }

    const AttentionInputs& inputs_;
    const AttentionPart& part_;
    const size_t first_token_;
    float* const room_;
    const size_t head_words_;
    Tile tile_;
};

template <typename Isa>
void attend(const AttentionInputs& inputs, const AttentionPart& part, std::byte* scratch,
            float* partial) {
    Attender<Isa>(inputs, part, scratch).run(partial);
}

}  // namespace
}  // namespace tightfit::operators
