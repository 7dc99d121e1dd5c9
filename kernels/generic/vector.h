/* Vector arithmetic for every instruction set. The including file has defined LANES, the types and its primitives. */
#pragma once

#include <math.h>

enum { PANEL_VECTORS = PANEL / LANES };

/* Any address will do: a prefetch never faults. */
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }
INLINE void prefetch_to_write(uintptr_t address) { __builtin_prefetch((const void *)address, 1); }
INLINE void prefetch_for_later(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }
INLINE void prefetch_to_read_once(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 0); }

INLINE void prefetch_range(uintptr_t address, size_t bytes) {
  for (size_t line = 0; line < bytes; line += LINE) prefetch(address + line);
}

INLINE Floats load(const void *from) {
  Floats v;
  memcpy(&v, from, sizeof v);
  return v;
}

INLINE void save(void *to, Floats v) { memcpy(to, &v, sizeof v); }

/* The first `count` lanes, or all of them if count is larger. The rest read as zero. */
INLINE Floats load_some(const float *from, size_t count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  float padded[LANES] = {0};
  memcpy(padded, from, count * sizeof(float));
  return load(padded);
}

INLINE void save_some(float *to, Floats v, size_t count) {
  if (__builtin_expect(count >= LANES, 1)) {
    save(to, v);
    return;
  }
  float padded[LANES];
  save(padded, v);
  memcpy(to, padded, count * sizeof(float));
}

INLINE void save_shorts(void *to, Ints v) {
  const Shorts narrow = __builtin_convertvector(v, Shorts);
  memcpy(to, &narrow, sizeof narrow);
}

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats load_bytes(const void *from) { return to_floats(widen_bytes(from)); }

/* One vector's worth of a panel's PANEL bytes. */
INLINE Floats load_panel_bytes(const void *panel, const int vector) {
#ifdef WIDENS_PANELS
  return to_floats(widen_in_panel(panel, vector));
#else
  return load_bytes((const int8_t *)panel + vector * LANES);
#endif
}

INLINE Floats keep(Ints mask, Floats v) { return (Floats)(mask & (Ints)v); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats magnitude(Floats v) { return (Floats)((Ints)v & INT32_MAX); }

INLINE Ints round_to_ints(Floats v) { return (Ints)((Words)(v + ROUNDER) - (Words)splat(ROUNDER)); }

/* Each lane changes places with the one `distance` away, which is a power of two. */
INLINE Floats swap_lanes(Floats v, const int distance) {
#if defined(__clang__)
  return __builtin_shufflevector(v, lane_numbers() ^ distance);
#else
  return __builtin_shuffle(v, lane_numbers() ^ distance);
#endif
}

INLINE float sum_lanes(Floats v) {
  UNROLL for (int half = LANES / 2; half; half /= 2) v += swap_lanes(v, half);
  return v[0];
}

INLINE float max_lane(Floats v) {
  UNROLL for (int half = LANES / 2; half; half /= 2) v = maximum(v, swap_lanes(v, half));
  return v[0];
}

static void add_scaled(float *y, const float *x, float scale, size_t width) {
  for (size_t i = 0; i < width; i += LANES)
    save_some(y + i, multiply_add(load_some(x + i, width - i), splat(scale), load_some(y + i, width - i)), width - i);
}

/* e^x for x <= 0, to about 2e-7. Zero below -60, so that no later product is subnormal and slow. NaN stays NaN. */
INLINE Floats exponential(Floats x) {
  x = maximum(splat(-61.0f), x);
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), twos = shifted - ROUNDER;
  Floats rest = multiply_add(twos, splat(-0.693359375f), x); /* ln 2 in two parts */
  rest = multiply_add(twos, splat(2.12194440e-4f), rest);
  const Floats square = rest * rest; /* Taylor's series, by pairs of terms that need not wait for each other */
  const Floats high = multiply_add(square, splat(1 / 720.0f), multiply_add(rest, splat(1 / 120.0f), splat(1 / 24.0f)));
  const Floats middle = multiply_add(high, square, multiply_add(rest, splat(1 / 6.0f), splat(0.5f)));
  const Floats series = multiply_add(middle, square, rest + 1.0f);
  return keep(~(x < -60.0f), series * (Floats)(((Words)shifted + 127) << 23));
}
