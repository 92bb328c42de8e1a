// Which rows of a batch the router sent to each expert.
#pragma once

#include <cstddef>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "ggml.h"

namespace tightfit {

// Fewer tokens are drafts, or several conversations' next tokens.
constexpr size_t kPromptTokens = 32;

// A token's first, second, ... choice of expert: one row of a MUL_MAT_ID node's result.
struct Row {
    size_t choice;
    size_t token;
};

struct Routing {
    Routing(const ggml::Tensor& ids, int experts)
        : tokens(static_cast<size_t>(ids.ne[1])), rows_of_expert(static_cast<size_t>(experts)) {
        const auto* data = static_cast<const std::byte*>(ids.data);
        for (size_t token = 0; token < tokens; ++token) {
            for (size_t choice = 0; choice < static_cast<size_t>(ids.ne[0]); ++choice) {
                const int32_t expert = *reinterpret_cast<const int32_t*>(data + token * ids.nb[1] +
                                                                         choice * ids.nb[0]);
                if (expert < -1 || expert >= experts) {
                    throw std::runtime_error("the router chose an expert that does not exist");
                }
                auto& rows = expert == -1 ? unrouted : rows_of_expert[static_cast<size_t>(expert)];
                rows.push_back({choice, token});
            }
        }
    }

    size_t experts_used() const {
        size_t used = 0;
        for (const std::vector<Row>& rows : rows_of_expert) used += !rows.empty();
        return used;
    }

    size_t tokens;
    std::vector<std::vector<Row>> rows_of_expert;
    std::vector<Row> unrouted;  // newer engines mark rows that are to be zero with -1
};

// One expert's share of a node.
struct Product {
    const ggml::Tensor* node;
    const std::byte* weights;
    const std::vector<Row>* rows;
};

// Whether a MUL_MAT_ID node's rows can be addressed as below.
inline bool has_plain_rows(const ggml::Tensor& node) {
    auto float_rows = [](const ggml::Tensor& tensor) {
        return tensor.type == ggml::kF32 && tensor.nb[0] == sizeof(float) && tensor.ne[3] == 1;
    };
    return float_rows(node) && float_rows(*node.src[1]) && node.src[2]->type == ggml::kI32;
}

// An input has either a row for each choice, or one row that all of a token's choices share.
inline float* address(const ggml::Tensor& tensor, Row row) {
    return reinterpret_cast<float*>(tensor.address(row.choice % tensor.size(1), row.token));
}

inline void clear_rows(const ggml::Tensor& node, const std::vector<Row>& rows) {
    for (Row row : rows) std::memset(address(node, row), 0, node.size(0) * sizeof(float));
}

}  // namespace tightfit
