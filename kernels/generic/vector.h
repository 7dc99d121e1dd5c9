/* Vector arithmetic for every instruction set. The including file has defined LANES, the types and its primitives. */
#pragma once

#include <math.h>

enum { PANEL_VECTORS = PANEL / LANES, LINE = 64 };

/* Any address will do: a prefetch never faults. */
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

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

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats keep(Ints mask, Floats v) { return (Floats)(mask & (Ints)v); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats magnitude(Floats v) { return (Floats)((Ints)v & INT32_MAX); }

INLINE Ints lane_numbers(void) {
  static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Ints)load(numbers);
}

/* Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits. */
#define ROUNDER 12582912.0f
INLINE Ints round_to_ints(Floats v) { return (Ints)((Words)(v + ROUNDER) - (Words)splat(ROUNDER)); }

INLINE float sum_lanes(Floats v) {
  float lanes[LANES];
  save(lanes, v);
  UNROLL for (int half = LANES / 2; half; half /= 2)
    UNROLL for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
  return lanes[0];
}

INLINE float max_lane(Floats v) {
  float top = v[0];
  UNROLL for (int i = 1; i < LANES; i++) top = v[i] > top ? v[i] : top;
  return top;
}

/* e^x for x <= 0, to about 2e-7. Zero below -60, so that no later product is subnormal and slow. NaN stays NaN. */
INLINE Floats exponential(Floats x) {
  x = choose(x < -61.0f, splat(-61.0f), x);
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), twos = shifted - ROUNDER;
  Floats rest = multiply_add(twos, splat(-0.693359375f), x); /* ln 2 in two parts */
  rest = multiply_add(twos, splat(2.12194440e-4f), rest);
  static const float taylor[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f};
  Floats series = splat(1 / 720.0f);
  UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, rest, splat(taylor[i]));
  return keep(~(x < -60.0f), series * (Floats)(((Words)shifted + 127) << 23));
}

/* Reads `streams` equal parts of the data side by side: the memory limit against which decoding is judged. */
static uint32_t read_memory(const uint8_t *data, size_t bytes, size_t streams) {
  const size_t part = bytes / streams / 128 * 128;
  Words seen = {0};
  for (size_t at = 0; at < part; at += 128)
    for (size_t stream = 0; stream < streams; stream++)
      UNROLL for (size_t i = 0; i < 128; i += sizeof seen) seen ^= (Words)load(data + stream * part + at + i);
  for (int i = 1; i < LANES; i++) seen[0] ^= seen[i];
  return seen[0];
}
