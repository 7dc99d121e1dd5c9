/* Integer products with VNNI, which sums them in 32 bits. The including file names its two instructions. */
#pragma once

#include "isa/x86_quantize.h"

#define BIASED_DOTS

INLINE void quantize_blocks(const float *values, size_t count, InputBlock *blocks, size_t stride, Layout layout) {
  quantize_with_avx2(values, count, blocks, stride, layout, (InputRounding){.together = 1, .bias = ROUNDER_BITS});
}

INLINE Ints multiply_add_pairs(Ints a, int32_t b, Ints sums) {
  return (Ints)DOT_SHORTS((Integers)sums, (Integers)a, X86(set1_epi32)(b));
}

INLINE Ints dot_start(int32_t correction, Layout layout) {
  (void)layout;
  return (Ints){0} + correction;
}

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, Layout layout) {
  (void)layout;
  const Integers half = DOT_BYTES((Integers)dot, (Integers)first, X86(set1_epi32)(four_codes(codes)));
  return (Ints)DOT_BYTES(half, (Integers)second, X86(set1_epi32)(four_codes(codes + 4)));
}

INLINE Ints dot_lanes(Ints dot, Words weights, Words inputs) { return (Ints)DOT_BYTES((Integers)dot, (Integers)weights, (Integers)inputs); }

INLINE Ints dot_finish(Ints dot, Layout layout) {
  (void)layout;
  return dot;
}
