// Finds out how this build of the engine lays out its structs, without changing any of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ggml.h"

namespace tightfit {

// Where a function pointer lies in one of the engine's structs, counted in pointers.
template <typename Owner, typename Function>
struct Slot {
    size_t index;

    Function& in(Owner* owner) const { return reinterpret_cast<Function*>(owner)[index]; }
};

struct Layout {
    ggml::Device* cpu;
    Slot<ggml::Device, ggml::InitBackend> init_backend;
    Slot<ggml::Backend, ggml::ComputeGraph> compute_graph;
    Slot<ggml::Backend, ggml::SetTensor> set_tensor;
    Slot<ggml::Device, ggml::WrapMemory> wrap_memory;
    Slot<ggml::Buffer, ggml::InitTensor> init_tensor;
    Slot<ggml::BufferType, ggml::AllocateBuffer> allocate_buffer;
    Slot<ggml::Registry, ggml::FindProcedure> find_procedure;
    // The ops' numbers; -1 for one that the build lacks.
    int mul_mat, mul_mat_id, flash_attention, delta_net, get_rows, copy, view, reshape;
    int32_t compute_flag;  // set on nodes that are to be computed; 0 if the build has none

    bool computes(const ggml::Tensor& node, int op) const {
        return node.op == op && (node.flags & compute_flag) == compute_flag;
    }
};

// Throws, naming the first thing that is not as this library needs it.
Layout prove_layout(const ggml::Api&);

}  // namespace tightfit
