/* Arm NEON with the dot-product extension. */
#if defined(__aarch64__)

#define KERNELS neon_kernels
#define NAME "neon"

#include "isa/arm.h"

/* The instruction multiplies signed bytes. Narrower values are valid as they are, and keep their offset until the
 * correction. 8-bit ones lose theirs by a flip of the top bit. */
INLINE Ints dot_start(int32_t correction, Layout layout) { return vdupq_n_s32(TRAITS[layout].value_bits < 8 ? correction : ROUNDER_BITS); }

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, Layout layout) {
  const uint32_t flip = TRAITS[layout].value_bits < 8 ? 0 : 0x80808080u;
  const int8x8_t inputs = vld1_s8(codes);
  dot = vdotq_lane_s32(dot, (int8x16_t)(first ^ flip), inputs, 0);
  return vdotq_lane_s32(dot, (int8x16_t)(second ^ flip), inputs, 1);
}

#include "generic/all.h"

#endif
