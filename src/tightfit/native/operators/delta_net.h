// A recurrent layer's gated delta rule, divided among the threads by the rows of its state.
#pragma once

#include "kernels.h"
#include "work.h"

namespace tightfit::operators {

class DeltaNet final : public Operator {
public:
    explicit DeltaNet(const Kernels& kernels) : kernels_(kernels) {}

    static bool supports(const DeltaInputs& inputs) { return inputs.width % kDeltaRows == 0; }

    void begin(const DeltaInputs& inputs) { inputs_ = inputs; }

    void plan(size_t threads) override {
        const size_t count = inputs_.streams * inputs_.heads * inputs_.width / kDeltaRows;
        tasks_.reset(count, threads, count);
    }

    void run(size_t) override {
        tasks_.take([&](size_t first, size_t end) {
            for (size_t row = first * kDeltaRows; row < end * kDeltaRows; row += kDeltaRows) {
                const size_t head = row / inputs_.width;
                kernels_.delta_rule(inputs_, head / inputs_.heads, head % inputs_.heads,
                                    row % inputs_.width);
            }
        });
    }

private:
    const Kernels& kernels_;
    DeltaInputs inputs_{};
    Tasks tasks_;
};

}  // namespace tightfit::operators
