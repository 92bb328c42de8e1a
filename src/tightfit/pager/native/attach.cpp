// Puts the pager between the engine and its CPU backend, by replacing three function pointers.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "job.h"
#include "pager.h"
#include "process.h"
#include "proof.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace tightfit {
namespace {

// Never freed: the engine may compute until the process ends.
Pager* pager;
Counters* counters;
Layout layout;
std::once_flag loading_finished;

ggml::InitBackend engine_init_backend;
ggml::FindProcedure engine_find_procedure;
std::atomic<ggml::ComputeGraph> engine_compute_graph;

ggml::Status compute_graph(ggml::Backend* backend, ggml::Graph* graph) {
    try {
        std::call_once(loading_finished, release_mapped_pages);
        return pager->compute({engine_compute_graph, backend, graph});
    } catch (const std::exception& error) {
        std::snprintf(counters->last_failure, sizeof counters->last_failure, "%s", error.what());
        ++counters->failures;
        return ggml::kFailed;
    }
}

ggml::Backend* init_backend(ggml::Device* device, const char* params) {
    ggml::Backend* backend = engine_init_backend(device, params);
    if (backend) {
        engine_compute_graph = layout.compute_graph.in(backend);
        layout.compute_graph.in(backend) = compute_graph;
    }
    return backend;
}

bool claim_numa() { return true; }

// The model loader reads the whole file in as it maps it, except on NUMA machines. It is the only
// caller that asks the registry, so claiming NUMA here changes nothing else.
void* find_procedure(ggml::Registry* registry, const char* name) {
    if (std::strcmp(name, "ggml_backend_cpu_is_numa") == 0) return reinterpret_cast<void*>(claim_numa);
    return engine_find_procedure(registry, name);
}

void attach(ggml::FindSymbol find) {
    const Job job = read_job();
    const ggml::Api api(find);
    layout = prove_layout(api);
    pager = new Pager(job, layout);
    counters = job.counters;

    stay_loaded();
    ggml::Registry* registry = api.backend_dev_backend_reg(layout.cpu);
    engine_init_backend = std::exchange(layout.init_backend.in(layout.cpu), init_backend);
    engine_find_procedure = std::exchange(layout.find_procedure.in(registry), find_procedure);
    counters->attached = 1;
}

}  // namespace
}  // namespace tightfit

// Call before the engine loads its model. On failure the engine is untouched, and its log says why.
EXPORT bool tightfit_pager_attach(tightfit::ggml::FindSymbol find) {
    try {
        if (!tightfit::pager) tightfit::attach(find);
        return true;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "tightfit: the pager cannot attach: %s\n", error.what());
        std::fflush(stderr);
        return false;
    }
}

// llama-server calls this on the library that GGML_BACKEND_PATH names, once its own backends are
// loaded. The pager is no backend, so the engine logs that it found none here, and goes on.
EXPORT void* ggml_backend_init() {
    // Its settings were planned for the pager. The gateway starts it again with others.
    if (!tightfit_pager_attach(tightfit::find_loaded_symbol)) std::_Exit(1);
    return nullptr;
}
