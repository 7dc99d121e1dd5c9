/* Arm NEON with the dot-product extension. */
#if defined(__aarch64__)

#include <arm_neon.h>

#define KERNELS neon_kernels
#define NAME "neon"
enum { LANES = 4, TILE_ROWS = 3, FLOAT_ROWS = 6, TILE_PANELS = 1, ROW_PANELS = 2, MANY_REGISTERS = 1 };

#include "generic/types.h"
#include "isa/plain_quantize.h"
#include "isa/plain_spreader.h"
#include "isa/spread_tables.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }

INLINE Ints widen_bytes(const void *from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four_codes(from))))));
}

INLINE Ints widen_pairs(const void *from) { return (Ints)vmovl_s8(vld1_s8(from)); }
INLINE Words repeat_sixteen(const void *from) { return (Words)vld1q_u8(from); }
INLINE Words shuffle_bytes(Words sixteen, Words picks) { return (Words)vqtbl1q_u8((uint8x16_t)sixteen, (uint8x16_t)picks); }

INLINE Ints multiply_add_pairs(Ints a, int32_t b, Ints sums) {
  const int16x4_t pair = vreinterpret_s16_s32(vdup_n_s32(b));
  return vmlal_lane_s16(vmlal_lane_s16(sums, vmovn_s32(a), pair, 0), vshrn_n_s32(a, 16), pair, 1);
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

/* The instruction multiplies signed bytes. Narrower values are valid as they are, and keep their offset until the
 * correction. 8-bit ones lose theirs by a flip of the top bit. */
INLINE Ints dot_start(int32_t correction, Layout layout) { return vdupq_n_s32(TRAITS[layout].value_bits < 8 ? correction : 0); }

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, Layout layout) {
  const uint32_t flip = TRAITS[layout].value_bits < 8 ? 0 : 0x80808080u;
  const int8x8_t inputs = vld1_s8(codes);
  dot = vdotq_lane_s32(dot, (int8x16_t)(first ^ flip), inputs, 0);
  return vdotq_lane_s32(dot, (int8x16_t)(second ^ flip), inputs, 1);
}

INLINE Ints dot_lanes(Ints dot, Words weights, Words inputs) { return vdotq_s32(dot, (int8x16_t)weights, (int8x16_t)inputs); }

INLINE Ints dot_finish(Ints dot, Layout layout) {
  (void)layout;
  return dot;
}

#include "generic/all.h"

#endif
