#include "hooks.h"

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "cache/dense.h"
#include "cache/views.h"
#include "checks.h"
#include "pager.h"
#include "process.h"
#include "uploads.h"

namespace tightfit {
namespace {

constexpr size_t kLargeBuffer = size_t{16} << 20;

std::vector<Extent> open_dense(const Job& job, Files& files) {
    std::vector<Extent> extents;
    std::vector<Job::Tensor> tensors = job.dense;
    if (kReleasesViews) tensors.insert(tensors.end(), job.embeddings.begin(), job.embeddings.end());
    for (const Job::Tensor& tensor : tensors) {
        extents.push_back({tensor.name, files.open(tensor.path), tensor.offset, tensor.bytes});
    }
    return extents;
}

// Something that we know about each of some objects of the engine's.
template <typename Owner, typename Value>
class Notes {
public:
    void set(Owner* owner, Value value) {
        std::lock_guard lock(mutex_);
        values_[owner] = value;
    }

    Value of(Owner* owner) {
        std::lock_guard lock(mutex_);
        return values_.at(owner);
    }

    // Puts a hook in place of a function, which is noted.
    void replace(Owner* owner, Slot<Owner, Value> slot, Value hook) {
        set(owner, slot.in(owner));
        slot.in(owner) = hook;
    }

private:
    std::mutex mutex_;
    std::map<Owner*, Value> values_;
};

struct Paging {
    Paging(const Job& job, Operators& operators, const Layout& layout)
        : experts(job, files),
          dense(open_dense(job, files), static_cast<int>(job.readers), *job.counters),
          pager(experts, operators, layout, *job.counters),
          uploads(experts, *job.counters) {}

    Files files;
    Experts experts;
    DenseWeights dense;
    Pager pager;
    Uploads uploads;
    Notes<ggml::Buffer, File*> mapped_file;
    // For each mapped file, what is read straight from it; or nothing. Under the experts' mutex.
    std::map<File*, std::string> mapped_for;
    std::atomic<bool> model_mapped{false};
    std::once_flag model_loaded;
};

struct State {
    State(const Job& job, ggml::FindSymbol find)
        : api(find), layout(prove_layout(api)), counters(*job.counters) {
        if (job.pool_bytes) paging.emplace(job, operators, layout);
        if (!job.kernel_level) return;
        const auto* kernels =
            operators::kernels_at(static_cast<operators::Level>(job.kernel_level));
        if (!kernels) throw std::runtime_error("this CPU cannot run the chosen kernels");
        enable_operators(operators, *kernels, api, find, layout, counters);
    }

    const ggml::Api api;
    const Layout layout;
    Counters& counters;
    std::mutex computing;  // a draft model and a vision encoder have backends of their own
    Operators operators{api, layout, counters};
    std::optional<Paging> paging;

    Notes<ggml::Device, ggml::InitBackend> init_backend;
    Notes<ggml::Device, ggml::WrapMemory> wrap_memory;
    Notes<ggml::BufferType, ggml::AllocateBuffer> allocate_buffer;
    Notes<ggml::Buffer, ggml::InitTensor> init_tensor;
    Notes<ggml::Backend, ggml::ComputeGraph> compute_graph;
    Notes<ggml::Backend, ggml::SetTensor> set_tensor;
    Notes<ggml::Registry, ggml::FindProcedure> find_procedure;
    std::atomic<bool> upload_failed{false};
};

State* state;  // never freed: the engine may compute until the process ends

// What the engine is given in place of a hook, since no exception may reach its C code.
template <auto hook>
struct Guarded;

template <typename Result, typename... Parameters, Result (*hook)(Parameters...)>
struct Guarded<hook> {
    static Result call(Parameters... arguments) noexcept {
        try {
            return hook(arguments...);
        } catch (const std::exception& error) {
            Counters& counters = state->counters;
            std::snprintf(counters.last_failure, sizeof counters.last_failure, "%s", error.what());
            ++counters.failures;
            std::fprintf(stderr, "tightfit: %s\n", error.what());
        }
        if constexpr (std::is_void_v<Result>) {
            state->upload_failed = true;  // a copy cannot fail, so the graph that needs it does
        } else if constexpr (std::is_pointer_v<Result>) {
            return nullptr;
        } else {
            return ggml::kFailed;
        }
    }
};

template <auto hook>
constexpr auto guarded = Guarded<hook>::call;

// Loading.

bool claim_numa() noexcept { return true; }

// The model loader reads the whole file in as it maps it, except on NUMA machines. It is the only
// caller that asks the registry, so claiming NUMA here changes nothing else.
void* find_procedure(ggml::Registry* registry, const char* name) {
    if (std::strcmp(name, "ggml_backend_cpu_is_numa") == 0)
        return reinterpret_cast<void*>(claim_numa);
    return state->find_procedure.of(registry)(registry, name);
}

// Called for each tensor that the loader leaves in one of the paged model's files.
ggml::Status init_tensor(ggml::Buffer* buffer, ggml::Tensor* tensor) {
    Paging& paging = *state->paging;
    if (!tensor->view_src) {
        File& file = *paging.mapped_file.of(buffer);
        paging.model_mapped = true;
        std::lock_guard lock(paging.experts.mutex);
        const bool is_paged = paging.experts.note_mapping(*tensor, file);
        const size_t bytes = tensor->nb[3] * tensor->size(3);
        std::byte* const copy = paging.dense.find(file, tensor->name, bytes);
        if (copy) tensor->data = copy;
        std::string& need = paging.mapped_for[&file];
        if (!is_paged && !copy) need = tensor->name;
    }
    const ggml::InitTensor original = state->init_tensor.of(buffer);
    return original ? original(buffer, tensor) : ggml::kSuccess;
}

// Another model in the process may have tensors of the same names and sizes, and is left alone.
ggml::Buffer* wrap_memory(ggml::Device* device, void* memory, size_t size, size_t largest_tensor) {
    Paging& paging = *state->paging;
    File* file = paging.files.mapped_at(memory);
    ggml::Buffer* buffer = state->wrap_memory.of(device)(device, memory, size, largest_tensor);
    if (!buffer || !file) return buffer;
    if (device == state->layout.cpu) {
        paging.mapped_file.set(buffer, file);
        state->init_tensor.replace(buffer, state->layout.init_tensor, guarded<init_tensor>);
    } else {
        std::lock_guard lock(paging.experts.mutex);
        paging.mapped_for[file] = "weights that a GPU reads in place";
    }
    return buffer;
}

// For weights that are not mapped, and for the caches.
ggml::Buffer* allocate_buffer(ggml::BufferType* type, size_t size) {
    ggml::Buffer* buffer = state->allocate_buffer.of(type)(type, size);
    if (buffer && size >= kLargeBuffer)
        prefer_huge_pages(state->api.backend_buffer_get_base(buffer), size);
    return buffer;
}

void unmap_files(Paging& paging) {
    for (const auto& [file, need] : paging.mapped_for) {
        if (!need.empty()) {
            state->counters.note_mapped_for(need.c_str());
        } else if (!release_views(*file, state->counters)) {
            state->counters.note_mapped_for("an engine that maps it in an unknown way");
        }
    }
}

// The pool stays empty until now, which leaves its RAM to the weights on their way to a GPU.
void finish_loading(Paging& paging) {
    std::call_once(paging.model_loaded, [&] {
        release_mapped_pages();
        allow_prefetching();
        paging.dense.settle();
        std::lock_guard lock(paging.experts.mutex);
        if (kReleasesViews) unmap_files(paging);  // while no reader has work
    });
}

// Computing.

ggml::Status compute_on_cpu(ggml::Backend* backend, ggml::Graph* graph) {
    const ggml::NodeRunner engine{state->compute_graph.of(backend), backend, graph};
    std::lock_guard lock(state->computing);
    if (!state->paging)
        return state->operators.compute(graph->nodes, graph->nodes + graph->node_count, engine);
    finish_loading(*state->paging);
    return state->paging->pager.compute(engine);
}

Uploads::Gpu gpu_of(ggml::Backend* backend) {
    return {backend, state->set_tensor.of(backend), state->api.backend_synchronize};
}

void set_tensor_on_gpu(ggml::Backend* backend, ggml::Tensor* to, const void* from, size_t offset,
                       size_t size) {
    const Uploads::Gpu gpu = gpu_of(backend);
    if (!state->paging->uploads.defer(gpu, to, from, offset, size))
        gpu.set_tensor(backend, to, from, offset, size);
}

ggml::Status compute_on_gpu(ggml::Backend* backend, ggml::Graph* graph) {
    state->paging->uploads.flush(gpu_of(backend));
    if (state->upload_failed.exchange(false)) return ggml::kFailed;
    return state->compute_graph.of(backend)(backend, graph);
}

ggml::Backend* init_backend(ggml::Device* device, const char* params) {
    ggml::Backend* backend = state->init_backend.of(device)(device, params);
    if (!backend) return nullptr;
    const Layout& layout = state->layout;
    std::optional<Paging>& paging = state->paging;
    if (device == layout.cpu) {
        state->compute_graph.replace(backend, layout.compute_graph, guarded<compute_on_cpu>);
        // A context is made once its model is loaded.
        if (paging && paging->model_mapped) finish_loading(*paging);
    } else if (paging && layout.set_tensor.in(backend)) {
        state->compute_graph.replace(backend, layout.compute_graph, guarded<compute_on_gpu>);
        state->set_tensor.replace(backend, layout.set_tensor, guarded<set_tensor_on_gpu>);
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
    for (size_t i = 0; i < api.backend_dev_count(); ++i) {
        state->init_backend.replace(api.backend_dev_get(i), layout.init_backend,
                                    guarded<init_backend>);
    }
    state->allocate_buffer.replace(api.backend_dev_buffer_type(layout.cpu), layout.allocate_buffer,
                                   guarded<allocate_buffer>);
    if (state->paging) {
        take_over_mapping();
        for (size_t i = 0; i < api.backend_dev_count(); ++i) {
            ggml::Device* device = api.backend_dev_get(i);
            if (layout.wrap_memory.in(device))
                state->wrap_memory.replace(device, layout.wrap_memory, guarded<wrap_memory>);
        }
        state->find_procedure.replace(api.backend_dev_backend_reg(layout.cpu),
                                      layout.find_procedure, guarded<find_procedure>);
    }
    state->counters.attached = 1;
}

}  // namespace tightfit
