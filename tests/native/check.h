// Just enough of a test runner: `cache_test NAME` runs one test.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#define CHECK(condition)                                                         \
    do {                                                                         \
        if (!(condition)) {                                                      \
            std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            std::exit(1);                                                        \
        }                                                                        \
    } while (false)

inline std::map<std::string, void (*)()> tests;

#define TEST(name)                                                \
    void name();                                                  \
    const bool name##_listed = tests.emplace(#name, name).second; \
    void name()

// What `action` throws, or an empty string.
template <typename Action>
std::string error_of(Action action) {
    try {
        action();
    } catch (const std::exception& error) {
        return error.what();
    }
    return "";
}
