/* Layer norm and RMS norm. */
#pragma once

#include "generic/vector.h"

typedef struct {
  float mean, inverse_deviation;
} Moments;

INLINE Moments measure(const Norm *norm, const float *x, size_t width) {
  if (norm->kind == NO_NORM) return (Moments){0, 1};
  float mean = 0;
  if (norm->kind == LAYER_NORM) {
    Floats sum = {0};
    for (size_t i = 0; i < width; i += LANES) sum += load_some(x + i, width - i);
    mean = sum_lanes(sum) / (float)width;
  }
  Floats squares = {0};
  for (size_t i = 0; i < width; i += LANES) {
    const Floats centred = keep(lane_numbers() < (int32_t)(width - i), load_some(x + i, width - i) - mean);
    squares = multiply_add(centred, centred, squares);
  }
  return (Moments){mean, 1 / sqrtf(sum_lanes(squares) / (float)width + norm->epsilon)};
}

/* The normalized features from `at` on, of which `left` remain. Lanes past those are zero. */
INLINE Floats normalized(const Norm *norm, Moments moments, const float *x, size_t at, size_t left) {
  Floats v = load_some(x + at, left);
  if (norm->kind == NO_NORM) return v;
  v = (v - moments.mean) * moments.inverse_deviation * load_some(norm->weight + at, left);
  return norm->bias ? v + load_some(norm->bias + at, left) : v;
}

static void normalize(const Norm *norm, const float *x, float *y, size_t width) {
  const Norm own = *norm; /* or the compiler would read it again after every store */
  const Moments moments = measure(&own, x, width);
  size_t i = 0;
  for (; i + LANES <= width; i += LANES) save(y + i, normalized(&own, moments, x, i, LANES));
  if (i < width) save_some(y + i, normalized(&own, moments, x, i, width - i), width - i);
}
