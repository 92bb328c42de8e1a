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

const wchar_t* job_path() { return _wgetenv(L"TIGHTFIT_NATIVE_JOB"); }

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

const char* job_path() { return std::getenv("TIGHTFIT_NATIVE_JOB"); }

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
    if (!job_path()) throw std::runtime_error("TIGHTFIT_NATIVE_JOB is not set");
    const Path path = job_path();
    std::ifstream file(path, std::ios::binary);
    uint64_t use_counters = 0;
    file.seekg(sizeof(Counters)).read(reinterpret_cast<char*>(&use_counters), sizeof use_counters);
    const size_t shared_bytes = sizeof(Counters) + (1 + use_counters) * sizeof(uint64_t);
    file.seekg(static_cast<std::streamoff>(shared_bytes));
    auto text = [&] {
        std::string field;
        if (!std::getline(file, field, '\0')) throw std::runtime_error("its job cannot be read");
        return field;
    };
    auto number = [&] { return std::stoull(text()); };
    // A braced list is evaluated from left to right.
    auto tensors = [&] {
        std::vector<Job::Tensor> list(number());
        for (Job::Tensor& tensor : list) tensor = {text(), text(), number(), number()};
        return list;
    };

    auto* counters = static_cast<Counters*>(map_start(path, shared_bytes));
    Job job{counters, number(), number(), number(), {}, {}, {}};
    if (!job.counters) throw std::runtime_error("its counters cannot be mapped");
    auto* uses = reinterpret_cast<std::atomic<uint64_t>*>(job.counters + 1) + 1;
    job.layers.resize(number());
    for (Job::Layer& layer : job.layers) {
        layer = {number(), uses, tensors()};
        uses += layer.experts;
    }
    job.dense = tensors();
    job.embeddings = tensors();
    return job;
}

}  // namespace tightfit
