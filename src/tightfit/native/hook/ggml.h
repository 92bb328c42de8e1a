// The little of ggml that this library touches. The structs are the engine's internals and may move
// between builds, so nothing here is used on a model before proof.cpp has checked it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace tightfit::ggml {

using Status = int;
constexpr Status kSuccess = 0;
constexpr Status kFailed = -1;

constexpr int kF32 = 0;
constexpr int kF16 = 1;
constexpr int kI32 = 26;

struct Tensor {
    int type;
    void* buffer;
    int64_t ne[4];  // elements in each dimension
    size_t nb[4];   // strides in bytes
    int op;
    int32_t op_params[16];
    int32_t flags;
    Tensor* src[10];
    Tensor* view_src;
    size_t view_offset;
    void* data;
    char name[64];
    void* extra;  // set when the engine has repacked the weights
    char padding[8];

    size_t size(int dimension) const { return static_cast<size_t>(ne[dimension]); }

    // Of a row, by its index in each further dimension.
    std::byte* address(size_t i1, size_t i2 = 0, size_t i3 = 0) const {
        return static_cast<std::byte*>(data) + i1 * nb[1] + i2 * nb[2] + i3 * nb[3];
    }
};

// Only the head of the struct: a Graph is never created or copied here.
struct Graph {
    int capacity;
    int node_count;
    int leaf_count;
    Tensor** nodes;
};

struct Backend;
struct Buffer;
struct BufferType;
struct Context;
struct Device;
struct Registry;

struct InitParams {
    size_t memory_size;
    void* memory;
    bool no_alloc;
};

// How the CPU backend multiplies a type of weights.
struct CpuTraits {
    void (*from_float)(const float*, void*, int64_t count);
    void (*vec_dot)(int count, float* result, size_t, const void*, size_t, const void*, size_t,
                    int);
    int vec_dot_type;  // of the input
};

using CustomOp = void (*)(Tensor* node, int thread, int threads, void* user_data);
using InitBackend = Backend* (*)(Device*, const char* params);
using ComputeGraph = Status (*)(Backend*, Graph*);
using SetTensor = void (*)(Backend*, Tensor*, const void* data, size_t offset, size_t size);
using WrapMemory = Buffer* (*)(Device*, void* memory, size_t size, size_t largest_tensor);
using AllocateBuffer = Buffer* (*)(BufferType*, size_t size);
using InitTensor = Status (*)(Buffer*, Tensor*);
using FindProcedure = void* (*)(Registry*, const char* name);

// Looks up one of the engine's exported functions; null if it has none of that name.
using FindSymbol = void* (*)(const char* name);

template <typename Function>
void resolve(Function& function, FindSymbol find, const char* name) {
    function = reinterpret_cast<Function>(find(name));
    if (!function) throw std::runtime_error(std::string("the engine does not export ") + name);
}

// The engine's public functions, each named as in ggml without the prefix.
struct Api {
    explicit Api(FindSymbol find);

    Context* (*init)(InitParams);
    void (*free)(Context*);
    size_t (*tensor_overhead)();
    Tensor* (*new_tensor_3d)(Context*, int type, int64_t, int64_t, int64_t);
    Tensor* (*set_name)(Tensor*, const char*);
    void* (*get_data)(const Tensor*);
    Tensor* (*mul_mat_id)(Context*, Tensor* weights, Tensor* input, Tensor* ids);
    const char* (*op_name)(int);
    size_t (*row_size)(int type, int64_t count);
    Graph* (*new_graph)(Context*);
    void (*build_forward_expand)(Graph*, Tensor*);
    Tensor** (*graph_nodes)(Graph*);
    size_t (*backend_dev_count)();
    Device* (*backend_dev_get)(size_t);
    Device* (*backend_dev_by_name)(const char*);
    Registry* (*backend_dev_backend_reg)(Device*);
    InitBackend backend_dev_init;
    WrapMemory backend_dev_buffer_from_host_ptr;
    BufferType* (*backend_dev_buffer_type)(Device*);
    AllocateBuffer backend_buft_alloc_buffer;
    void* (*backend_buffer_get_base)(Buffer*);
    InitTensor backend_buffer_init_tensor;
    void (*backend_free)(Backend*);
    SetTensor backend_tensor_set_async;
    void (*backend_synchronize)(Backend*);
    ComputeGraph backend_graph_compute_async;
    FindProcedure backend_reg_get_proc_address;
};

// Computes any run of nodes with the engine's own code, by lending `graph` another node list.
// Reusing the graph keeps its use counts, so the engine fuses nodes just as it does unpaged.
struct NodeRunner {
    ComputeGraph compute;
    Backend* backend;
    Graph* graph;

    Status operator()(Tensor** nodes, size_t count) const;
};

}  // namespace tightfit::ggml
