// The library's one entry point. attach.py declares the same structs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "counters.h"
#include "ggml.h"

#ifdef _WIN32
#define TIGHTFIT_EXPORT extern "C" __declspec(dllexport)
#else
#define TIGHTFIT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

struct TightfitStack {
    const char* name;
    const char* path;
    uint64_t offset;
    uint64_t matrix_bytes;
    uint64_t experts;
};

struct TightfitPagerConfig {
    const TightfitStack* stacks;
    uint64_t stack_count;
    uint64_t pool_bytes;
    uint64_t readers;
    tightfit::Counters* counters;  // must outlive the engine
};

// Call once, before the engine loads its model. On failure the engine is untouched, and
// `counters->last_failure` says why.
TIGHTFIT_EXPORT bool tightfit_pager_attach(const TightfitPagerConfig*, tightfit::ggml::FindSymbol);
