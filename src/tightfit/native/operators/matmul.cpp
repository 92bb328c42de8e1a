#include "matmul.h"

namespace tightfit::operators {
namespace {

// More inputs than this would not stay in a core's L2 cache.
constexpr size_t kMostPairs = 128;
// A run of tasks covers at most this many products of a strip with an input.
constexpr size_t kLongestRun = 256;
constexpr size_t kPrefetchBytes = 4096;

}  // namespace

bool Matmul::has_kernel(Type type, size_t columns) const {
    return kernels_.multiply(type) && columns % kGroup == 0;
}

void Matmul::begin(Type type, size_t columns, const ForeignType& foreign) {
    kernel_ = has_kernel(type, columns) ? kernels_.multiply(type) : nullptr;
    foreign_ = foreign;
    columns_ = columns;
    quantized_bytes_ = type == Type::kF32 ? 0
                       : kernel_          ? divide_up(columns, kBlock) * sizeof(InputBlock)
                                          : foreign.input_bytes;
    is_quantized_ = quantized_bytes_ == 0;
    inputs_.clear();
    clear_matrices();
}

void Matmul::clear_matrices() {
    matrices_.clear();
    input_of_pair_.clear();
    pairs_.clear();
}

void Matmul::add_matrix(const std::byte* weights, size_t rows, size_t row_bytes) {
    matrices_.push_back({weights, rows, row_bytes, pairs_.size(), 0});
}

void Matmul::add_product(size_t input, float* output) {
    input_of_pair_.push_back(input);
    pairs_.push_back({nullptr, output});
    ++matrices_.back().pairs;
}

void Matmul::plan(size_t threads) {
    if (!is_quantized_) quantized_.divide(inputs_.size(), quantized_bytes_);
    quantizing_.reset(is_quantized_ ? 0 : inputs_.size(), threads, inputs_.size());
    is_quantized_ = true;
    for (size_t i = 0; i < pairs_.size(); ++i) {
        const size_t input = input_of_pair_[i];
        pairs_[i].input = quantized_bytes_ ? quantized_.area<const void>(input) : inputs_[input];
    }

    shares_.clear();
    size_t tasks = 0, most_pairs = 1;
    for (const Matrix& matrix : matrices_) {
        const size_t count = divide_up(matrix.pairs, kMostPairs);
        for (size_t i = 0; i < count; ++i) {
            const size_t first = matrix.pairs * i / count, end = matrix.pairs * (i + 1) / count;
            tasks += divide_up(matrix.rows, kStripRows);
            shares_.push_back({matrix, tasks});
            shares_.back().matrix.first_pair += first;
            shares_.back().matrix.pairs = end - first;
            most_pairs = std::max(most_pairs, end - first);
        }
    }
    panels_.divide(threads, kPanelBytes);
    multiplying_.reset(tasks, threads, kLongestRun / most_pairs);
}

void Matmul::run(size_t thread) {
    quantizing_.take([&](size_t first, size_t end) { quantize(first, end); });
    quantizing_.wait();
    multiplying_.take(
        [&](size_t first, size_t end) { multiply(first, end, panels_.area(thread)); });
}

void Matmul::quantize(size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) {
        if (kernel_) {
            kernels_.quantize(inputs_[i], columns_, quantized_.area<InputBlock>(i));
        } else {
            foreign_.quantize(inputs_[i], quantized_.area(i), static_cast<int64_t>(columns_));
        }
    }
}

void Matmul::multiply(size_t first_task, size_t end_task, std::byte* panel) const {
    auto share = std::partition_point(shares_.begin(), shares_.end(), [&](const Share& each) {
        return each.end_task <= first_task;
    });
    for (size_t task = first_task; task < end_task; task = share++->end_task) {
        const Matrix& matrix = share->matrix;
        const size_t start = share->end_task - divide_up(matrix.rows, kStripRows);
        const Strip strip{matrix.weights,
                          matrix.row_bytes,
                          columns_,
                          (task - start) * kStripRows,
                          std::min((end_task - start) * kStripRows, matrix.rows),
                          &pairs_[matrix.first_pair],
                          matrix.pairs};
        kernel_ ? kernel_(strip, panel) : multiply_foreign(strip);
    }
}

void Matmul::multiply_foreign(const Strip& strip) const {
    const size_t end = strip.end_row * strip.row_bytes;
    size_t fetched = strip.first_row * strip.row_bytes;
    for (size_t row = strip.first_row; row < strip.end_row; ++row) {
        const size_t ahead = std::min((row + 1) * strip.row_bytes + kPrefetchBytes, end);
        for (; fetched < ahead; fetched += 64) __builtin_prefetch(strip.weights + fetched);
        for (const Pair* pair = strip.pairs; pair != strip.pairs + strip.pair_count; ++pair) {
            foreign_.dot(static_cast<int>(columns_), pair->output + row, 0,
                         strip.weights + row * strip.row_bytes, 0, pair->input, 0, 1);
        }
    }
}

}  // namespace tightfit::operators
