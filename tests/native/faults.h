// A file system that refuses or fails on demand. test_native.py has the linker send the system's
// open and read calls here.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "cache/file.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#endif

enum class Fault {
    none,
    refuse_direct_open,
    refuse_direct_read,
    io_error,
    short_reads,
    slow,
    stuck
};
inline std::atomic<Fault> fault{Fault::none};
inline std::atomic<int> reads_begun, reads_under_way, most_reads_at_once;

inline void pause_briefly() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

// Delays a read as the fault says, and returns how much of it is to be served.
inline size_t begin_read(size_t size, bool direct) {
    ++reads_begun;
    const int now = ++reads_under_way;
    int most = most_reads_at_once;
    while (now > most && !most_reads_at_once.compare_exchange_weak(most, now)) continue;
    if (fault == Fault::slow) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    while (fault == Fault::stuck) pause_briefly();
    --reads_under_way;
    return fault == Fault::short_reads ? std::min(size, direct ? tightfit::kSector : 1000) : size;
}

extern "C" {
#ifdef _WIN32

// Calls into a DLL go through a pointer, which is what the linker wraps here.
extern decltype(&CreateFileW) __real___imp_CreateFileW;
extern decltype(&ReadFile) __real___imp_ReadFile;
static std::atomic<HANDLE> direct_handle;

static HANDLE WINAPI open_file(LPCWSTR path, DWORD access, DWORD share,
                               LPSECURITY_ATTRIBUTES security, DWORD creation, DWORD flags,
                               HANDLE model) {
    const bool direct = flags & FILE_FLAG_NO_BUFFERING;
    if (direct && fault == Fault::refuse_direct_open)
        return SetLastError(ERROR_INVALID_PARAMETER), INVALID_HANDLE_VALUE;
    HANDLE file = __real___imp_CreateFileW(path, access, share, security, creation, flags, model);
    if (direct) direct_handle = file;
    return file;
}

static BOOL WINAPI read_file(HANDLE file, LPVOID buffer, DWORD size, LPDWORD done,
                             LPOVERLAPPED request) {
    const bool direct = file == direct_handle;
    // Wine lets an unaligned read pass, which Windows would refuse.
    const bool unaligned =
        (reinterpret_cast<uintptr_t>(buffer) | size | request->Offset) % tightfit::kSector;
    if (direct && (unaligned || fault == Fault::refuse_direct_read))
        return SetLastError(ERROR_INVALID_PARAMETER), FALSE;
    if (fault == Fault::io_error) return ++reads_begun, SetLastError(ERROR_CRC), FALSE;
    return __real___imp_ReadFile(file, buffer, static_cast<DWORD>(begin_read(size, direct)), done,
                                 request);
}

decltype(&CreateFileW) __wrap___imp_CreateFileW = open_file;
decltype(&ReadFile) __wrap___imp_ReadFile = read_file;

#else

int __real_open(const char*, int, ...);
ssize_t __real_pread(int, void*, size_t, off_t);

int __wrap_open(const char* path, int flags, ...) {
    if (fault == Fault::refuse_direct_open && (flags & O_DIRECT)) return errno = EINVAL, -1;
    return __real_open(path, flags);
}

ssize_t __wrap_pread(int file, void* buffer, size_t size, off_t offset) {
    static std::atomic<int> calls;
    const bool direct = fcntl(file, F_GETFL) & O_DIRECT;
    if (fault == Fault::refuse_direct_read && direct) return errno = EINVAL, -1;
    if (fault == Fault::io_error) return ++reads_begun, errno = EIO, -1;
    if (fault == Fault::short_reads && ++calls % 3 == 0) return errno = EINTR, -1;
    return __real_pread(file, buffer, begin_read(size, direct), offset);
}

#endif
}
