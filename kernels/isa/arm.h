/* What the Arm sets share. */
#pragma once

#include <arm_neon.h>

enum { LANES = 4, TILE_ROWS = 2, FLOAT_ROWS = 6, TILE_PANELS = 1, ROW_PANELS = 2, MANY_REGISTERS = 1 };
#define BIASED_DOTS
#define SHIFTS_BYTES
#define WIDENS_PANELS
#define SPLITS_PAIRS
#define K_QUANT_ROWS

#include "generic/types.h"
#include "isa/plain_spreader.h"
#include "isa/spread_tables.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }

INLINE Ints widen_bytes(const void *from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four_codes(from))))));
}

INLINE Ints widen_in_panel(const void *panel, const int vector) {
  const int8x16_t bytes = vld1q_s8(panel);
  const int16x8_t shorts = vector < 2 ? vmovl_s8(vget_low_s8(bytes)) : vmovl_high_s8(bytes);
  return vector % 2 ? vmovl_high_s16(shorts) : vmovl_s16(vget_low_s16(shorts));
}

INLINE Ints widen_pairs(const void *from) { return (Ints)vmovl_s8(vld1_s8(from)); }
INLINE Words repeat_sixteen(const void *from) { return (Words)vld1q_u8(from); }
INLINE Words shuffle_bytes(Words sixteen, Words picks) { return (Words)vqtbl1q_u8((uint8x16_t)sixteen, (uint8x16_t)picks); }

INLINE Ints multiply_add_pairs(Ints a, int32_t b, Ints sums) {
  const int16x4_t pair = vreinterpret_s16_s32(vdup_n_s32(b));
  return vmlal_lane_s16(vmlal_lane_s16(sums, vmovn_s32(a), pair, 0), vshrn_n_s32(a, 16), pair, 1);
}

INLINE void multiply_add_pairs_twice(Ints a, Ints next, int32_t b, Ints *sums, Ints *next_sums) {
  const int16x4_t pair = vreinterpret_s16_s32(vdup_n_s32(b));
  const int16x8_t first = vuzp1q_s16((int16x8_t)a, (int16x8_t)next), second = vuzp2q_s16((int16x8_t)a, (int16x8_t)next);
  *sums = vmlal_lane_s16(vmlal_lane_s16(*sums, vget_low_s16(first), pair, 0), vget_low_s16(second), pair, 1);
  *next_sums = vmlal_high_lane_s16(vmlal_high_lane_s16(*next_sums, first, pair, 0), second, pair, 1);
}

/* Sizes are compared as integers, so that NaN wins. Values that are not finite must reach the output: they make the scale NaN. */
INLINE void quantize_block(const float *values, InputBlock *block, Layout layout) {
  Floats parts[BLOCK / LANES];
  Words tops = (Words)vdupq_n_f32(1e-30f);
  UNROLL for (int i = 0; i < BLOCK / LANES; i++) tops = vmaxq_u32(tops, (Words)vabsq_f32(parts[i] = vld1q_f32(values + i * LANES)));
  const float top = ((Floats)vdupq_n_u32(vmaxvq_u32(tops)))[0], scale = top / 127 + top * 0, inverse = 1 / scale;
  int32_t totals[2];
  UNROLL for (int half = 0; half < 2; half++) {
    int16x8_t whole[4];
    UNROLL for (int i = 0; i < 4; i++) whole[i] = (int16x8_t)vcvtnq_s32_f32(parts[4 * half + i] * inverse);
    const int8x16_t codes = vuzp1q_s8((int8x16_t)vuzp1q_s16(whole[0], whole[1]), (int8x16_t)vuzp1q_s16(whole[2], whole[3]));
    vst1q_s8(block->codes + 16 * half, codes);
    totals[half] = vaddlvq_s8(codes);
  }
  block->scale = scale;
  const int steps = steps_in_block(layout);
  if (steps == 1) totals[0] += totals[1];
  for (int step = 0; step < steps; step++) {
    block->extras[step].correction = ROUNDER_BITS - totals[step] * value_offset(layout);
    if (has_minima(layout)) block->extras[steps + step].sum = (float)totals[step] * scale;
  }
}

INLINE void quantize_blocks(const float *values, size_t count, InputBlock *blocks, size_t stride, Layout layout) {
  for (size_t i = 0; i < count; i++) quantize_block(values + i * BLOCK, input_at(blocks, i * stride, layout), layout);
}

INLINE void spread(Spreader *spreader, const int pair, uint8_t *to, const int bits) {
  const SpreadTables *const tables = &spread_tables;
  const uint8_t *masks = spreader->masks + 16 * pair;
  UNROLL for (int i = 0; i < 16; i += 2) {
    const uint8x16_t order = vcombine_u8(vld1_u8(tables->low[masks[i]]), vld1_u8(tables->high[masks[i + 1]]));
    const uint8_t *middle = spreader->kept + tables->counts[masks[i]];
    spreader->kept = middle + tables->counts[masks[i + 1]];
    vst1q_u8(to + 8 * i, veorq_u8(vqtbl1q_u8(vld1q_u8(middle - 8), order), vdupq_n_u8(zero_byte(bits))));
  }
}

INLINE Ints dot_lanes(Ints dot, Words weights, Words inputs) { return vdotq_s32(dot, (int8x16_t)weights, (int8x16_t)inputs); }

INLINE Ints dot_finish(Ints dot, Layout layout) {
  (void)layout;
  return dot;
}
