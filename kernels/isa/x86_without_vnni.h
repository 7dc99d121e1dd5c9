/* Integer products without VNNI. Byte products are summed in 16 bits for as long as that provably cannot saturate. */
#pragma once

#include "isa/x86_quantize.h"

/* A lane is then two sums of 16 products for the whole block. They may wrap on the way, but each starts from its own
 * correction, so it ends within 16 * 16 * 127 < 2^15. */
INLINE bool stays_short(int bits) { return bits <= 5; }

INLINE void quantize_blocks(const float *values, size_t count, InputBlock *blocks, size_t stride, Encoding encoding) {
  const int bits = code_bits(encoding);
  /* Four products of codes up to 6 bits fit as they are: 4 * 63 * 127 < 2^15. Only 8-bit codes need room made for them. */
  const int together = bits <= 6 ? 1 : encoding == FINE_INT8 ? 2 : 4;
  quantize_with_avx2(values, count, blocks, stride, bits, together, stays_short(bits));
}

INLINE Ints multiply_add_pairs(Ints a, int32_t b, Ints sums) {
  sums = (Ints)((Words)sums + (Words)X86(madd_epi16)((Integers)a, X86(set1_epi32)(b)));
  SETTLE(sums);
  return sums;
}

INLINE Ints widen(Integers shorts) { return (Ints)X86(madd_epi16)(shorts, X86(set1_epi32)(0x00010001)); }

INLINE Ints dot_start(int32_t correction, int bits) {
  (void)bits;
  return (Ints){0} + correction;
}

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, Encoding layout) {
  const Integers low = X86(maddubs_epi16)((Integers)first, X86(set1_epi32)(four_codes(codes)));
  const Integers high = X86(maddubs_epi16)((Integers)second, X86(set1_epi32)(four_codes(codes + 4)));
  const Integers both = X86(add_epi16)(low, high);
  const Words wide = layout == FINE_INT8 ? (Words)widen(low) + (Words)widen(high) : (Words)widen(both);
  dot = stays_short(code_bits(layout)) ? (Ints)X86(add_epi16)((Integers)dot, both) : (Ints)((Words)dot + wide);
  SETTLE(dot); /* or the compiler delays the additions and runs out of registers */
  return dot;
}

INLINE Ints dot_finish(Ints dot, int bits) { return stays_short(bits) ? widen((Integers)dot) : dot; }

/* Widening is a multiplication, so it applies a compact block's whole-numbered scales for nothing. One shuffle makes each
 * scale the high byte of two int16, so the sums come out this many times too large. */
#define WIDENING_GAIN 256

INLINE Ints load_widening_scales(const void *from) {
  return (Ints)X86(shuffle_epi8)(repeat_bytes(from), (Integers)(lane_numbers() * 0x01000100 | 0x00800080));
}

INLINE Ints dot_finish_scaled(Ints dot, Ints scales) { return (Ints)X86(madd_epi16)((Integers)dot, (Integers)scales); }
