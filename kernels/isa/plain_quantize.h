/* Quantizing a block of activations in plain C. */
#pragma once

#include <math.h>

#include "kernels.h"

INLINE void quantize_block(const float *values, InputBlock *block, Layout layout) {
  float top = 1e-30f;
  int finite = 1;
  for (int i = 0; i < BLOCK; i++) {
    top = fabsf(values[i]) > top ? fabsf(values[i]) : top;
    finite &= isfinite(values[i]) != 0;
  }
  const float scale = top / 127, inverse = 1 / scale;
  const int steps = steps_in_block(layout);
  block->scale = finite ? scale : NAN; /* values that are not finite must reach the output */
  for (int step = 0; step < steps; step++) {
    int32_t total = 0;
    for (int i = step * BLOCK / steps; i < (step + 1) * BLOCK / steps; i++) {
      block->codes[i] = finite ? (int8_t)rintf(values[i] * inverse) : 0;
      total += block->codes[i];
    }
    block->extras[step].correction = -total * value_offset(layout);
    if (has_minima(layout)) block->extras[steps + step].sum = (float)total * block->scale;
  }
}

INLINE void quantize_blocks(const float *values, size_t count, InputBlock *blocks, size_t stride, Layout layout) {
  for (size_t i = 0; i < count; i++) quantize_block(values + i * BLOCK, input_at(blocks, i * stride, layout), layout);
}
