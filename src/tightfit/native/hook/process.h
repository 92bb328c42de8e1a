// What the library needs from the process that it has been loaded into.
#pragma once

namespace tightfit {

// One of ggml's functions, if the process has loaded ggml as shared libraries.
void* find_loaded_symbol(const char* name);

// A function of the library that holds `neighbour`. The engine loads its CPU backend privately.
void* find_symbol_beside(void* neighbour, const char* name);

// Keeps this library loaded, whatever the engine then does with its handle.
void stay_loaded();

// Windows's loader has the whole model read in as it maps it, NUMA or not. This stops that.
void refuse_prefetching();
// For once the model is loaded: the engine also prefetches single rows of some embeddings.
void allow_prefetching();

// Lets go of the pages of read-only file mappings. Those still in use come back from the OS's
// cache; those of weights that were uploaded to a GPU no longer count against the process.
void release_mapped_pages();

}  // namespace tightfit
