// Puts the pager between the engine and its CPU backend, by replacing three function pointers.
#include "api.h"

#include <cstdio>
#include <cstring>
#include <stdexcept>

#include "pager.h"
#include "proof.h"

namespace tightfit {
namespace {

// Never freed: the engine may compute until the process ends.
Pager* pager;
Counters* counters;
Layout layout;

ggml::InitBackend engine_init_backend;
ggml::FindProcedure engine_find_procedure;
std::atomic<ggml::ComputeGraph> engine_compute_graph;

void record(Counters& record, const std::exception& error) {
    std::snprintf(record.last_failure, sizeof record.last_failure, "%s", error.what());
    ++record.failures;
}

ggml::Status compute_graph(ggml::Backend* backend, ggml::Graph* graph) {
    try {
        return pager->compute({engine_compute_graph, backend, graph});
    } catch (const std::exception& error) {
        record(*counters, error);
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

void attach(const TightfitPagerConfig& config, ggml::FindSymbol find) {
    if (pager) throw std::runtime_error("the pager is already attached");
    const ggml::Api api(find);
    layout = prove_layout(api);
    pager = new Pager(config, layout);
    counters = config.counters;

    ggml::Registry* registry = api.backend_dev_backend_reg(layout.cpu);
    engine_init_backend = std::exchange(layout.init_backend.in(layout.cpu), init_backend);
    engine_find_procedure = std::exchange(layout.find_procedure.in(registry), find_procedure);
}

}  // namespace
}  // namespace tightfit

bool tightfit_pager_attach(const TightfitPagerConfig* config, tightfit::ggml::FindSymbol find) {
    try {
        tightfit::attach(*config, find);
        return true;
    } catch (const std::exception& error) {
        tightfit::record(*config->counters, error);
        return false;
    }
}
