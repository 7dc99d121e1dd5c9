/* Arm NEON with the int8 matrix extension: Graviton 3, Apple's M2, and later ones. */
#if defined(__aarch64__)

#define KERNELS neon_i8mm_kernels
#define NAME "neon_i8mm"
#define PAIRED_TILES

#include "isa/arm.h"

INLINE Ints dot_start(int32_t correction, Layout layout) {
  (void)layout;
  return vdupq_n_s32(correction);
}

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, Layout layout) {
  (void)layout;
  const int8x8_t inputs = vld1_s8(codes);
  return vusdotq_lane_s32(vusdotq_lane_s32(dot, (uint8x16_t)first, inputs, 0), (uint8x16_t)second, inputs, 1);
}

#include "generic/all.h"

#endif
