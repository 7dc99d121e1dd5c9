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

#define NO_UNROLL _Pragma("GCC unroll 1")

/* On x86, makes the compiler put a vector in a register here, and forget what it knows of its value. */
#ifndef SETTLE
#define SETTLE(vector) __asm__("" : "+v"(vector))
#endif

/* Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits. */
#define ROUNDER 12582912.0f
enum { ROUNDER_BITS = 0x4B400000 };

enum { PIECE_BLOCKS = 8, PIECE = PIECE_BLOCKS * BLOCK }; /* blocks of a row that are quantized together */

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINE int32_t four_codes(const int8_t *codes) {
  int32_t four;
  memcpy(&four, codes, sizeof four);
  return four;
}

INLINE Ints lane_numbers(void) {
  static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints lanes;
  memcpy(&lanes, numbers, sizeof lanes);
  return lanes;
}
