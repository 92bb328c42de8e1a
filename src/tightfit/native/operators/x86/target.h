// Compiles the code between BEGIN_TARGET and END_TARGET for more than the baseline CPU.
//
// Every system header is read here, first. Their inline functions are shared with the rest of the
// library, and so must not get instructions that the CPU may lack.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "../kernels.h"

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

// Arrays of vectors become registers only if every loop over them is unrolled and inlined.
// A sanitizer takes minutes to instrument that much code, and needs no speed.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNROLL
#define INLINE inline
#else
#define UNROLL PRAGMA(GCC unroll 16)
#define INLINE inline __attribute__((always_inline))
#endif
