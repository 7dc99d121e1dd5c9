/* Integer products without VNNI. Byte products are summed in 16 bits for as long as that provably cannot saturate. */
#pragma once

#include "isa/x86_quantize.h"

/* A lane is then two sums in 16 bits for all the inputs of a step. They may wrap on the way, but each starts from its own
 * correction, so it ends within 16 * 16 * 127 < 2^15, or for half a block within 8 * 32 * 127. */
INLINE bool stays_short(Layout layout) {
  return TRAITS[layout].short_sums == WHOLE_STEP || TRAITS[layout].short_sums == WHOLE_STEP_WITH_ROOM;
}

INLINE int products_to_make_room_for(Layout layout) {
  switch (TRAITS[layout].short_sums) {
    case WHOLE_STEP:
    case FOURS: return 1; /* 4 * 63 * 127 < 2^15 */
    case WHOLE_STEP_WITH_ROOM: return 16;
    case FOURS_WITH_ROOM: return 4;
    case PAIRS_WITH_ROOM: return 2;
  }
  __builtin_unreachable();
}

INLINE void quantize_blocks(const float *values, size_t count, InputBlock *blocks, size_t stride, Layout layout) {
  const InputRounding rounding = {.together = products_to_make_room_for(layout), .in_shorts = stays_short(layout)};
  quantize_with_avx2(values, count, blocks, stride, layout, rounding);
}

INLINE Ints multiply_add_pairs(Ints a, int32_t b, Ints sums) {
  sums = (Ints)((Words)sums + (Words)X86(madd_epi16)((Integers)a, X86(set1_epi32)(b)));
  SETTLE(sums);
  return sums;
}

INLINE Ints widen(Integers shorts) { return (Ints)X86(madd_epi16)(shorts, X86(set1_epi32)(0x00010001)); }

INLINE Ints dot_start(int32_t correction, Layout layout) {
  (void)layout;
  return (Ints){0} + correction;
}

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, Layout layout) {
  const Integers low = X86(maddubs_epi16)((Integers)first, X86(set1_epi32)(four_codes(codes)));
  const Integers high = X86(maddubs_epi16)((Integers)second, X86(set1_epi32)(four_codes(codes + 4)));
  const Integers both = X86(add_epi16)(low, high);
  const Words wide = TRAITS[layout].short_sums == PAIRS_WITH_ROOM ? (Words)widen(low) + (Words)widen(high) : (Words)widen(both);
  dot = stays_short(layout) ? (Ints)X86(add_epi16)((Integers)dot, both) : (Ints)((Words)dot + wide);
  SETTLE(dot); /* or the compiler delays the additions and runs out of registers */
  return dot;
}

/* For a layout that stays short. */
INLINE Ints dot_lanes(Ints dot, Words weights, Words inputs) {
  return (Ints)X86(add_epi16)((Integers)dot, X86(maddubs_epi16)((Integers)weights, (Integers)inputs));
}

INLINE Ints dot_finish(Ints dot, Layout layout) { return stays_short(layout) ? widen((Integers)dot) : dot; }

/* Widening is a multiplication, so it applies a compact block's whole-numbered scales for nothing. One shuffle makes each
 * scale the high byte of two int16, so the sums come out this many times too large. */
#define WIDENING_GAIN 256

INLINE Ints load_widening_scales(const void *from) {
  return (Ints)X86(shuffle_epi8)(repeat_bytes(from), (Integers)(lane_numbers() * 0x01000100 | 0x00800080));
}

INLINE Ints dot_finish_scaled(Ints dot, Ints scales) { return (Ints)X86(madd_epi16)((Integers)dot, (Integers)scales); }
