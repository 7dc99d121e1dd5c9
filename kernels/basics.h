/* What every file of the kernels begins with. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#ifndef INLINE /* sanitized builds override this and UNROLL, or they take many minutes */
#define INLINE static inline __attribute__((always_inline))
#endif

#define COUNT(array) (sizeof(array) / sizeof *(array))

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t larger(size_t a, size_t b) { return a > b ? a : b; }
INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
