#include "process.h"

#ifdef _WIN32
#include <windows.h>

#include <initializer_list>
#else
#include <dlfcn.h>
#include <sys/mman.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <string>
#endif

namespace tightfit {

#ifdef _WIN32

void* find_loaded_symbol(const char* name) {
    for (const char* library : {"ggml-base.dll", "ggml.dll", "libggml-base.dll", "libggml.dll"}) {
        HMODULE module = GetModuleHandleA(library);
        if (FARPROC function = module ? GetProcAddress(module, name) : nullptr) {
            return reinterpret_cast<void*>(function);
        }
    }
    return nullptr;
}

void stay_loaded() {
    HMODULE self;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                       reinterpret_cast<LPCWSTR>(stay_loaded), &self);
}

void release_mapped_pages() {}

#else

void* find_loaded_symbol(const char* name) { return dlsym(RTLD_DEFAULT, name); }

void stay_loaded() {
    Dl_info self;
    if (dladdr(reinterpret_cast<void*>(stay_loaded), &self)) dlopen(self.dli_fname, RTLD_NOW);
}

void release_mapped_pages() {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        uintptr_t start, end;
        char access[5];
        if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %4s", &start, &end, access) == 3 &&
            std::strcmp(access, "r--s") == 0 && line.find(" /dev/") == line.npos) {
            madvise(reinterpret_cast<void*>(start), end - start, MADV_DONTNEED);
        }
    }
}

#endif

}  // namespace tightfit
