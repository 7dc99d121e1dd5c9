/* Integer products without VNNI. Byte products are summed in 16 bits for as long as that provably cannot saturate. */
#pragma once

#include "isa/x86_quantize.h"

INLINE void quantize_blocks(const float *values, size_t count, InputBlock *blocks, size_t stride, Encoding encoding) {
  const int bits = code_bits(encoding);
  /* Four products of 6-bit codes fit as they are: 4 * 63 * 127 < 2^15. INT5 and INT6 leave more room than they need,
   * and must go on doing so, or their models' logits would change. */
  const int together = bits == 4 || is_compact(encoding) ? 1 : encoding == FINE_INT8 ? 2 : 4;
  quantize_with_avx2(values, count, blocks, stride, bits, together);
}

INLINE Ints multiply_add_pairs(Ints a, int32_t b, Ints sums) {
  sums = (Ints)((Words)sums + (Words)X86(madd_epi16)((Integers)a, X86(set1_epi32)(b)));
  SETTLE(sums);
  return sums;
}

INLINE Ints widen(Integers shorts) { return (Ints)X86(madd_epi16)(shorts, X86(set1_epi32)(0x00010001)); }

/* With 4-bit weights a whole block stays in 16 bits: 16 * 15 * 127 < 2^15. */
INLINE Ints dot_start(int32_t correction, int bits) { return (Ints){0} + (bits == 4 ? 0 : correction); }

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, Encoding layout) {
  const Integers low = X86(maddubs_epi16)((Integers)first, X86(set1_epi32)(four_codes(codes)));
  const Integers high = X86(maddubs_epi16)((Integers)second, X86(set1_epi32)(four_codes(codes + 4)));
  const Integers both = X86(add_epi16)(low, high);
  const Words wide = layout == FINE_INT8 ? (Words)widen(low) + (Words)widen(high) : (Words)widen(both);
  dot = code_bits(layout) == 4 ? (Ints)X86(add_epi16)((Integers)dot, both) : (Ints)((Words)dot + wide);
  SETTLE(dot); /* or the compiler delays the additions and runs out of registers */
  return dot;
}

INLINE Ints dot_finish(Ints dot, int32_t correction, int bits) {
  return bits == 4 ? (Ints)((Words)widen((Integers)dot) + (uint32_t)correction) : dot;
}
