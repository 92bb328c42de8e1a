#include "hooks.h"

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "dense.h"
#include "pager.h"
#include "process.h"
#include "uploads.h"

namespace tightfit {
namespace {

std::vector<Extent> open_dense(const Job& job, Files& files) {
    std::vector<Extent> extents;
    for (const Job::Tensor& tensor : job.dense) {
        extents.push_back({tensor.name, files.open(tensor.path), tensor.offset, tensor.bytes});
    }
    return extents;
}

// The functions that a hook replaced, by the engine's object that held them.
template <typename Owner, typename Function>
class Originals {
public:
    void replace(Owner* owner, Slot<Owner, Function> slot, Function hook) {
        std::lock_guard lock(mutex_);
        functions_[owner] = std::exchange(slot.in(owner), hook);
    }

    Function of(Owner* owner) {
        std::lock_guard lock(mutex_);
        return functions_.at(owner);
    }

private:
    std::mutex mutex_;
    std::map<Owner*, Function> functions_;
};

struct State {
    State(const Job& job, ggml::FindSymbol find)
        : api(find),
          layout(prove_layout(api)),
          counters(*job.counters),
          experts(job, files),
          dense(open_dense(job, files), static_cast<int>(job.readers), counters) {}

    const ggml::Api api;
    const Layout layout;
    Counters& counters;
    Files files;
    Experts experts;
    DenseWeights dense;
    Pager pager{experts, layout, counters};
    Uploads uploads{experts, counters};

    std::atomic<bool> model_mapped{false};
    std::once_flag model_loaded;
    Originals<ggml::Device, ggml::InitBackend> init_backend;
    Originals<ggml::Device, ggml::WrapMemory> wrap_memory;
    Originals<ggml::Buffer, ggml::InitTensor> init_tensor;
    Originals<ggml::Backend, ggml::ComputeGraph> compute_graph;
    Originals<ggml::Backend, ggml::SetTensor> set_tensor;
    Originals<ggml::Registry, ggml::FindProcedure> find_procedure;
};

State* state;  // never freed: the engine may compute until the process ends

// No exception may reach the engine's C code.
template <typename Action>
ggml::Status reporting_failure(Action action) {
    try {
        return action();
    } catch (const std::exception& error) {
        Counters& counters = state->counters;
        std::snprintf(counters.last_failure, sizeof counters.last_failure, "%s", error.what());
        ++counters.failures;
        return ggml::kFailed;
    }
}

// Loading.

bool claim_numa() { return true; }

// The model loader reads the whole file in as it maps it, except on NUMA machines. It is the only
// caller that asks the registry, so claiming NUMA here changes nothing else.
void* find_procedure(ggml::Registry* registry, const char* name) {
    if (std::strcmp(name, "ggml_backend_cpu_is_numa") == 0)
        return reinterpret_cast<void*>(claim_numa);
    return state->find_procedure.of(registry)(registry, name);
}

// Called for each tensor that the loader leaves in the mapped file.
ggml::Status init_tensor(ggml::Buffer* buffer, ggml::Tensor* tensor) {
    if (!tensor->view_src) {
        state->model_mapped = true;
        state->uploads.note_mapping(*tensor);
        const size_t bytes = tensor->nb[3] * static_cast<size_t>(tensor->ne[3]);
        if (std::byte* copy = state->dense.find(tensor->name, bytes)) tensor->data = copy;
    }
    const ggml::InitTensor original = state->init_tensor.of(buffer);
    return original ? original(buffer, tensor) : ggml::kSuccess;
}

ggml::Buffer* wrap_memory(ggml::Device* device, void* memory, size_t size, size_t largest_tensor) {
    ggml::Buffer* buffer = state->wrap_memory.of(device)(device, memory, size, largest_tensor);
    if (buffer) state->init_tensor.replace(buffer, state->layout.init_tensor, init_tensor);
    return buffer;
}

// The pool stays empty until now, which leaves its RAM to the weights on their way to a GPU.
void finish_loading() {
    std::call_once(state->model_loaded, [] {
        release_mapped_pages();
        allow_prefetching();
        state->dense.settle();
        std::lock_guard lock(state->experts.mutex);
        state->experts.load_hot_set();
    });
}

// Computing.

ggml::Status compute_on_cpu(ggml::Backend* backend, ggml::Graph* graph) {
    return reporting_failure([&] {
        finish_loading();
        return state->pager.compute({state->compute_graph.of(backend), backend, graph});
    });
}

Uploads::Gpu gpu_of(ggml::Backend* backend) {
    return {backend, state->set_tensor.of(backend), state->api.backend_synchronize};
}

void set_tensor_on_gpu(ggml::Backend* backend, ggml::Tensor* to, const void* from, size_t offset,
                       size_t size) {
    const Uploads::Gpu gpu = gpu_of(backend);
    if (!state->uploads.defer(gpu, to, from, offset, size))
        gpu.set_tensor(backend, to, from, offset, size);
}

ggml::Status compute_on_gpu(ggml::Backend* backend, ggml::Graph* graph) {
    const ggml::Status uploaded = reporting_failure([&] {
        state->uploads.flush(gpu_of(backend));
        return ggml::kSuccess;
    });
    return uploaded == ggml::kSuccess ? state->compute_graph.of(backend)(backend, graph) : uploaded;
}

ggml::Backend* init_backend(ggml::Device* device, const char* params) {
    ggml::Backend* backend = state->init_backend.of(device)(device, params);
    if (!backend) return nullptr;
    const Layout& layout = state->layout;
    if (device == layout.cpu) {
        state->compute_graph.replace(backend, layout.compute_graph, compute_on_cpu);
        if (state->model_mapped) finish_loading();  // a context is made once its model is loaded
    } else if (layout.set_tensor.in(backend)) {
        state->compute_graph.replace(backend, layout.compute_graph, compute_on_gpu);
        state->set_tensor.replace(backend, layout.set_tensor, set_tensor_on_gpu);
    }
    return backend;
}

}  // namespace

void install_hooks(ggml::FindSymbol find) {
    if (state) return;
    state = new State(read_job(), find);
    const ggml::Api& api = state->api;
    const Layout& layout = state->layout;

    stay_loaded();
    refuse_prefetching();
    for (size_t i = 0; i < api.backend_dev_count(); ++i) {
        state->init_backend.replace(api.backend_dev_get(i), layout.init_backend, init_backend);
    }
    state->wrap_memory.replace(layout.cpu, layout.wrap_memory, wrap_memory);
    state->find_procedure.replace(api.backend_dev_backend_reg(layout.cpu), layout.find_procedure,
                                  find_procedure);
    state->counters.attached = 1;
}

}  // namespace tightfit
