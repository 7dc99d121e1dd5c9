/* Quantizing a block of activations in plain C. */
#pragma once

#include <math.h>

#include "kernels.h"

INLINE void quantize_block(const float *values, InputBlock *block, int bits) {
  float top = 1e-30f;
  int finite = 1;
  for (int i = 0; i < BLOCK; i++) {
    top = fabsf(values[i]) > top ? fabsf(values[i]) : top;
    finite &= isfinite(values[i]) != 0;
  }
  const float scale = top / 127, inverse = 1 / scale;
  int32_t total = 0;
  for (int i = 0; i < BLOCK; i++) {
    block->codes[i] = finite ? (int8_t)rintf(values[i] * inverse) : 0;
    total += block->codes[i];
  }
  block->correction = -total * (1 << (bits - 1));
  block->scale = finite ? scale : NAN; /* values that are not finite must reach the output */
}

INLINE void quantize_blocks(const float *values, size_t count, InputBlock *blocks, size_t stride, Encoding encoding) {
  for (size_t i = 0; i < count; i++) quantize_block(values + i * BLOCK, blocks + i * stride, code_bits(encoding));
}
