#include "job.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#ifdef _WIN32
#include <windows.h>
#else
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace tightfit {
namespace {

using Path = std::filesystem::path;

#ifdef _WIN32

const wchar_t* job_path() { return _wgetenv(L"TIGHTFIT_PAGER_JOB"); }

void* map_start(const Path& path, size_t size) {
    HANDLE file = CreateFileW(path.c_str(), GENERIC_READ | GENERIC_WRITE,
                              FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                              OPEN_EXISTING, 0, nullptr);
    if (file == INVALID_HANDLE_VALUE) return nullptr;
    HANDLE mapping = CreateFileMappingW(file, nullptr, PAGE_READWRITE, 0, 0, nullptr);
    CloseHandle(file);
    if (!mapping) return nullptr;
    void* memory = MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, size);
    CloseHandle(mapping);
    return memory;
}

#else

const char* job_path() { return std::getenv("TIGHTFIT_PAGER_JOB"); }

void* map_start(const Path& path, size_t size) {
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return nullptr;
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return memory == MAP_FAILED ? nullptr : memory;
}

#endif

}  // namespace

Job read_job() {
    if (!job_path()) throw std::runtime_error("TIGHTFIT_PAGER_JOB is not set");
    const Path path = job_path();
    std::ifstream file(path, std::ios::binary);
    file.seekg(sizeof(Counters));
    auto text = [&] {
        std::string field;
        if (!std::getline(file, field, '\0')) throw std::runtime_error("its job cannot be read");
        return field;
    };
    auto number = [&] { return std::stoull(text()); };

    // A braced list is evaluated from left to right.
    Job job{static_cast<Counters*>(map_start(path, sizeof(Counters))), number(), number(), {}};
    if (!job.counters) throw std::runtime_error("its counters cannot be mapped");
    for (uint64_t left = number(); left > 0; --left) {
        job.tensors.push_back({text(), text(), number(), number(), number()});
    }
    return job;
}

}  // namespace tightfit
