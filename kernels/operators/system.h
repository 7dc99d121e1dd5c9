/* What the kernels need of the operating system. */
#pragma once

#include <stdlib.h>

#include "basics.h"

#ifdef _WIN32
#include <malloc.h>

__declspec(dllimport) int SwitchToThread(void); /* windows.h defines many of our names */

INLINE void yield_core(void) { SwitchToThread(); }
INLINE void *allocate_lines(size_t count) { return _aligned_malloc(64 * count, 64); }
INLINE void free_lines(void *lines) { _aligned_free(lines); }
#else
#include <sched.h>

INLINE void yield_core(void) { sched_yield(); }
INLINE void *allocate_lines(size_t count) { return aligned_alloc(64, 64 * count); }
INLINE void free_lines(void *lines) { free(lines); }
#endif
