/* One row times Q4_K or Q5_K panels, for Arm. With four lanes, a header that is unpacked into floats costs a third of all
 * the instructions. Here its sub-scales stay bytes until their block is multiplied. They give the same steps and minima. */
#pragma once

#include "generic/sums.h"

INLINE bool is_k_quant_row(const Strip *strip, const Layout layout) {
  const bool may_be = has_headers(layout) && has_minima(layout) && steps_in_block(layout) == 1;
  return may_be && strip->rows == 1 && strip->encoding->sub_scales == SIX_BITS && strip->depth % SUPERBLOCK == 0;
}

/* One vector's worth of a panel's bytes, none of which is negative. Each goes into ROUNDER's low bits: converting is slower. */
INLINE Floats small_bytes_as_floats(Words panel, const int vector) {
  const uint8x16_t bytes = (uint8x16_t)panel, zeros = vdupq_n_u8(0);
  const uint16x8_t low = (uint16x8_t)(vector < 2 ? vzip1q_u8(bytes, zeros) : vzip2q_u8(bytes, zeros)), high = vdupq_n_u16(ROUNDER_BITS >> 16);
  return (Floats)(vector % 2 ? vzip2q_u16(low, high) : vzip1q_u16(low, high)) - ROUNDER;
}

/* `spans` are the steps times the value offset, which is a power of two. The dot products are divided by it as they become
 * floats, and a span is then one multiply-add from its minimum. */
INLINE void k_quant_block(const uint8_t *codes, const Words sub_scales[2], Floats scales[2][PANEL_VECTORS], const InputBlock *x,
                          Floats *totals, const Layout layout) {
  const int32_t halvings = (TRAITS[layout].value_bits - 1) << 23; /* in a float's exponent */
  const Ints start = vdupq_n_s32(x->extras[0].correction - halvings);
  const int8x16_t halves[2] = {vld1q_s8(x->codes), vld1q_s8(x->codes + 16)};
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
    Ints dots = start;
    UNROLL for (int group = 0; group < GROUPS; group += 4) {
      const uint8_t *from = codes + v * sizeof(Words);
      dots = vdotq_laneq_s32(dots, (int8x16_t)group_codes(from, group, layout), halves[group / 4], 0);
      dots = vdotq_laneq_s32(dots, (int8x16_t)group_codes(from, group + 1, layout), halves[group / 4], 1);
      dots = vdotq_laneq_s32(dots, (int8x16_t)group_codes(from, group + 2, layout), halves[group / 4], 2);
      dots = vdotq_laneq_s32(dots, (int8x16_t)group_codes(from, group + 3, layout), halves[group / 4], 3);
    }
    const Floats spans = small_bytes_as_floats(sub_scales[0], v) * scales[0][v];
    const Floats weighed = ((Floats)dots - ROUNDER / (float)value_offset(layout)) * spans;
    const Factors factors = {.minima = {multiply_add(small_bytes_as_floats(sub_scales[1], v), scales[1][v], spans)}};
    add_block((float *)(totals + v), weighed, &factors, input_factors(x, layout), layout);
  }
}

/* Returns its end. */
INLINE const uint8_t *k_quant_superblock(const uint8_t *at, const Encoding *encoding, const InputBlock *x, float *restrict sums,
                                         const Layout layout) {
  enum { SUB_SCALE_BYTES = RUN_SUB_SCALES * 6 / 8, HEADER_BYTES = 2 * (SCALE_BYTES + SUB_SCALE_BYTES) };
  UNROLL for (size_t line = 0; line < HEADER_BYTES; line += LINE) prefetch_line((uintptr_t)at + line, STREAM_PREFETCH);
  _Alignas(64) int8_t bytes[2][RUN_SUB_SCALES]; /* the sub-scales of the steps, and of the minima */
  Floats scales[2][PANEL_VECTORS], totals[PANEL_VECTORS];
  UNROLL for (int i = 0; i < 2; i++) {
    unpack_six_bits(at + 2 * SCALE_BYTES + i * SUB_SCALE_BYTES, 0, bytes[i]);
    const float unit = encoding->super_scale * (i ? -1 : (float)value_offset(layout));
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) scales[i][v] = load_halves(at + i * SCALE_BYTES + v * LANES * 2) * unit;
  }
  at += HEADER_BYTES;
  memcpy(totals, sums, sizeof totals);
  NO_UNROLL for (const int8_t *own = *bytes; own != bytes[1]; own += PANEL, at += block_bytes(layout), x = input_at(x, 1, layout)) {
    __asm__("" : "+r"(own), "+r"(at), "+r"(x)); /* or Clang derives each from a counter, at every turn */
    prefetch_block(at, layout, STREAM_PREFETCH);
    k_quant_block(at, (Words[]){(Words)load(own), (Words)load(own + RUN_SUB_SCALES)}, scales, x, totals, layout);
  }
  memcpy(sums, totals, sizeof totals);
  return at;
}

/* The panels take turns, a superblock at a time. */
INLINE void multiply_k_quant_row(const Strip *strip, float *sums, const Layout layout) {
  for (size_t done = 0; done < strip->depth; done += SUPERBLOCK)
    NO_UNROLL for (size_t p = 0; p < strip->panels; p++) {
      const InputBlock *x = input_at(strip->x, done, layout);
      strip->readers[p].at = k_quant_superblock(strip->readers[p].at, strip->encoding, x, sums + panel_sums(p, 1), layout);
    }
}
