// Multiplies rows of an input with any number of matrices: a dense one, or a layer's experts.
#pragma once

#include <vector>

#include "kernels.h"
#include "work.h"

namespace tightfit::operators {

// The engine's own functions for a type of weights that has no kernel here.
struct ForeignType {
    void (*quantize)(const float* row, void* quantized, int64_t columns);
    void (*dot)(int columns, float* result, size_t, const void* weights, size_t, const void* input,
                size_t, int rows);
    size_t input_bytes;  // of a quantised row
};

class Matmul final : public Operator {
public:
    explicit Matmul(const Kernels& kernels) : kernels_(kernels) {}

    bool has_kernel(Type, size_t columns) const;

    // Starts on a new input, which is quantised once. `foreign` serves if the type has no kernel.
    void begin(Type, size_t columns, const ForeignType& foreign = {});
    void add_input(const float* row) { inputs_.push_back(row); }

    // Starts on further matrices for the same input.
    void clear_matrices();
    void add_matrix(const std::byte* weights, size_t rows, size_t row_bytes);
    // Has the last matrix multiplied with an input row, by its place among those added.
    void add_product(size_t input, float* output);

    void plan(size_t threads) override;
    void run(size_t thread) override;

private:
    struct Matrix {
        const std::byte* weights;
        size_t rows, row_bytes;
        size_t first_pair, pairs;
    };

    // A matrix with some of its pairs. Each strip of its rows is a task.
    struct Share {
        Matrix matrix;
        size_t end_task;
    };

    void quantize(size_t first, size_t end);
    void multiply(size_t first_task, size_t end_task, std::byte* panel) const;
    void multiply_foreign(const Strip&) const;

    const Kernels& kernels_;
    Multiply kernel_ = nullptr;
    ForeignType foreign_{};
    size_t columns_ = 0;
    size_t quantized_bytes_ = 0;  // of a row; 0 if the floats are used as they are
    bool is_quantized_ = false;

    std::vector<const float*> inputs_;
    std::vector<Matrix> matrices_;
    std::vector<size_t> input_of_pair_;
    std::vector<Pair> pairs_;
    std::vector<Share> shares_;
    Scratch quantized_, panels_;
    Tasks quantizing_, multiplying_;
};

}  // namespace tightfit::operators
