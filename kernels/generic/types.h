/* The vector types, LANES wide, and the unrolling that keeps arrays of them in registers. */
#pragma once

#include <string.h>

#include "kernels.h"

/* Given a count, Clang would unroll before inlining has made the loop's length known, and leave a loop for the rest. */
#if !defined(UNROLL) && defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#elif !defined(UNROLL)
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINE int32_t four_codes(const int8_t *codes) {
  int32_t four;
  memcpy(&four, codes, sizeof four);
  return four;
}
