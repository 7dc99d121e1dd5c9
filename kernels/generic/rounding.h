/* Rounding weights to codes, for conversion. Nothing is fused or reordered, so every instruction set writes the same folder. */
#pragma once

#include "generic/vector.h"

INLINE Floats inverse_or_zero(Floats v) { return keep(magnitude(v) > 1e-30f, 1 / v); }

INLINE Floats nearest_codes(Floats v, float half_range) {
  const Floats clipped = -maximum(splat(1 - half_range), -maximum(splat(-half_range), v));
  return clipped + ROUNDER - ROUNDER;
}

/* Each lane is one block. Its largest weight is tried on each of the peak codes, and the least squared error wins. */
static Floats best_scales(Floats weights[BLOCK], const ScaleSearch *search) {
  Floats highest = weights[0], lowest_negated = -weights[0], zero_if_finite = {0};
  for (int i = 0; i < BLOCK; i++) {
    highest = maximum(highest, weights[i]), lowest_negated = maximum(lowest_negated, -weights[i]);
    zero_if_finite += weights[i] * 0.0f;
  }
  /* The peak goes to the negative side, which has one more code. */
  const Floats unit = choose(highest > lowest_negated, -highest, lowest_negated), inverse = inverse_or_zero(unit);
  for (int i = 0; i < BLOCK; i++) weights[i] *= inverse;

  const float half_range = (float)(1 << (search->bits - 1));
  Floats best_scale = {0}, best_gain = {0};
  for (size_t attempt = 0; attempt < search->peak_count; attempt++) {
    const double peak = search->peak_codes[attempt];
    /* Least squares for the scale, in terms of the rounding error, which float32 can still resolve at 8 bits. */
    Floats along = {0}, codes_squared = {0}, errors_squared = {0};
    for (int i = 0; i < BLOCK; i++) {
      const Floats exact = weights[i] * (float)peak, code = nearest_codes(exact, half_range), error = exact - code;
      along += error * code, codes_squared += code * code, errors_squared += error * error;
    }
    const Floats stretch = along / maximum(splat(1), codes_squared);
    const Floats gain = (float)(peak * peak) / (errors_squared - along * stretch + 1e-6f);
    best_scale = choose(gain > best_gain, (1 + stretch) / (float)peak, best_scale);
    best_gain = maximum(best_gain, gain);
  }
  return choose(zero_if_finite == 0.0f, best_scale * unit, splat(NAN));
}

static void search_scales(const float *weights, size_t blocks, const ScaleSearch *search, float *scales) {
  for (size_t first = 0; first < blocks; first += LANES) {
    Floats across[BLOCK];
    for (size_t lane = 0; lane < LANES; lane++) {
      const float *block = weights + smaller(first + lane, blocks - 1) * BLOCK;
      for (int i = 0; i < BLOCK; i++) memcpy((float *)(across + i) + lane, block + i, sizeof *block);
    }
    save_some(scales + first, best_scales(across, search), blocks - first);
  }
}

static void round_weights(const float *weights, size_t blocks, int bits, const float *scales, int8_t *codes) {
  typedef int8_t Codes __attribute__((vector_size(LANES)));
  const float half_range = (float)(1 << (bits - 1));
  for (size_t block = 0; block < blocks; block++) {
    const float inverse = scales[block] ? 1 / scales[block] : 0;
    for (size_t at = block * BLOCK; at < (block + 1) * BLOCK; at += LANES) {
      const Codes narrow = __builtin_convertvector(round_to_ints(nearest_codes(load(weights + at) * inverse, half_range)), Codes);
      memcpy(codes + at, &narrow, sizeof narrow);
    }
  }
}
