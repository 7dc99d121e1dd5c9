/* Activation functions. */
#pragma once

#include "generic/vector.h"

INLINE Floats sigmoid(Floats x) {
  const Floats small = exponential(-magnitude(x));
  return choose(x < 0.0f, small, splat(1)) / (1.0f + small);
}

/* The normal distribution function, through Abramowitz and Stegun's 7.1.26 for erfc: within 1.5e-7. */
INLINE Floats normal_distribution(Floats x) {
  static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0.0f};
  const Floats z = magnitude(x) * 0.70710678f, t = 1.0f / multiply_add(z, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  UNROLL for (int i = 0; i < 5; i++) series = multiply_add(series, t, splat(terms[i]));
  const Floats tail = 0.5f * series * exponential(-z * z);
  return choose(x < 0.0f, tail, 1.0f - tail);
}

/* limit * tanh(x / limit) */
INLINE Floats soft_cap(Floats x, float limit) {
  const Floats small = exponential(magnitude(x) * (-2 / limit)), size = limit * (1.0f - small) / (1.0f + small);
  return choose(x < 0.0f, -size, size);
}

INLINE Floats at_most(Floats x, float limit) { return choose(x > limit, splat(limit), x); }

/* Those without a limit. */
INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case GELU: return x * normal_distribution(x);
    case GELU_TANH: return x * sigmoid(1.59576912f * x * multiply_add(x * x, splat(0.044715f), splat(1)));
    case QUICK_GELU: return x * sigmoid(1.702f * x);
    case RELU: return keep(~(x < 0.0f), x);
    case RELU2: return keep(~(x < 0.0f), x * x);
    case SILU: return x * sigmoid(x);
    case SIGMOID: return sigmoid(x);
    default: return x;
  }
}

INLINE Floats activate_alone(Activation activation, float limit, Floats x) {
  return activation == SOFT_CAP ? soft_cap(x, limit) : activate(activation, x);
}

INLINE Floats activate_gated(Activation activation, float limit, Floats gate, Floats x) {
  if (activation != CLAMPED_SWIGLU) return x * activate_alone(activation, limit, gate);
  return (1.0f - at_most(-at_most(x, limit), limit)) * activate(QUICK_GELU, at_most(gate, limit));
}
