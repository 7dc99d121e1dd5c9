/* Unpacking a superblock's header into the steps of its blocks. That happens once for SUPERBLOCK blocks, so it is done
 * out of line, and the loops over the blocks need not know the encoding. */
#pragma once

#include "generic/streams.h"

enum { MOST_STEPS = 2 * SUPERBLOCK }; /* of a row, in a superblock */

typedef struct {
  _Alignas(64) float steps[MOST_STEPS][PANEL];
  float minima[MOST_STEPS][PANEL];
} Header;

/* Sub-scales are packed in runs of [SUPERBLOCK, PANEL]. */
enum { RUN_SUB_SCALES = SUPERBLOCK * PANEL };

/* The first half of a run is in the low nibbles of a line. */
INLINE void unpack_nibbles(const uint8_t *from, const int8_t *multipliers, int8_t *to) {
  const Words table = repeat_sixteen(multipliers);
  UNROLL for (size_t at = 0; at < LINE; at += sizeof(Words))
    UNROLL for (int half = 0; half < 2; half++)
      save(to + half * LINE + at, (Floats)shuffle_bytes(table, (Words)load(from + at) >> 4 * half & 0x0F0F0F0F));
}

/* Three quarters of a run are in the low bits of their bytes. The last has two bits above each of those, lowest first. */
INLINE void unpack_six_bits(const uint8_t *from, const uint8_t less, int8_t *to) {
  typedef uint8_t Quarter __attribute__((vector_size(RUN_SUB_SCALES / 4)));
  typedef uint32_t QuarterWords __attribute__((vector_size(RUN_SUB_SCALES / 4)));
  QuarterWords last = {0};
  UNROLL for (int i = 0; i < 4; i++) {
    QuarterWords words = last;
    if (i < 3) {
      memcpy(&words, from + i * sizeof words, sizeof words);
      last |= words >> (6 - 2 * i) & 0x03030303u << 2 * i;
      words &= 0x3F3F3F3F;
    }
    const Quarter values = (Quarter)words - less;
    memcpy(to + i * sizeof values, &values, sizeof values);
  }
}

/* to[count, PANEL] = sub_scales * scales, and if `steps` are given, that is taken from so many of them. */
INLINE void scale_bytes(const int8_t *sub_scales, const Floats scales[], const size_t count, const float *steps, float offset, float *to) {
  UNROLL for (size_t i = 0; i < count; i++) {
    Floats results[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
      const Floats product = load_panel_bytes(sub_scales + i * PANEL, v) * (steps ? -scales[v] : scales[v]);
      results[v] = steps ? multiply_add(load(steps + i * PANEL + v * LANES), splat(offset), product) : product;
    }
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) save(to + i * PANEL + v * LANES, results[v]);
  }
}

/* Half of it, since the values are doubled. */
INLINE Floats half_of_float8(Ints bytes) {
  return choose(bytes < 8, to_floats(bytes) * 0x1p-10f, (Floats)(((Words)bytes << 20) + ((127 - 8) << 23)));
}

/* Those that would be subnormal are zero. */
INLINE Floats power_of_two(Ints bytes) {
  const Ints exponents = (bytes & 0xFF) - 1;
  return keep(exponents > 0, (Floats)((Words)exponents << 23));
}

#define EACH_VECTOR(at, count) for (size_t at = 0; at < (count) * PANEL; at += LANES)

/* The steps of so many blocks. Given those, their minima: a file's are for codes that count from 0, and are subtracted. */
INLINE void read_sub_scales(const Encoding *encoding, const uint8_t *super_scales, const uint8_t *from, size_t blocks,
                            const float *steps, float *to) {
  const size_t runs = (size_t)steps_in_block(encoding->layout), count = blocks * runs;
  const float offset = (float)value_offset(encoding->layout);
  Floats scales[PANEL_VECTORS];
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
    scales[v] = encoding->super_scale ? load_halves(super_scales + v * LANES * 2) * encoding->super_scale : splat(1);
  _Alignas(64) int8_t bytes[MOST_STEPS * PANEL];
  switch (encoding->sub_scales) {
    case NO_SUB_SCALES: EACH_VECTOR(at, count) save(to + at, scales[at % PANEL / LANES]); return;
    case SIGNED_BYTES: EACH_VECTOR(at, count) save(to + at, load_bytes(from + at) * scales[at % PANEL / LANES]); return;
    case FLOAT16S: EACH_VECTOR(at, count) save(to + at, load_halves(from + 2 * at)); return;
    case FLOAT16_FOR_TWO: /* after an odd count there is room for one more */
      for (size_t pair = 0; 2 * pair < count; pair++)
        UNROLL for (size_t at = 0; at < PANEL; at += LANES) {
          const Floats both = load_halves(from + 2 * (pair * PANEL + at));
          save(to + 2 * pair * PANEL + at, both), save(to + (2 * pair + 1) * PANEL + at, both);
        }
      return;
    case EXPONENTS: EACH_VECTOR(at, count) save(to + at, power_of_two(widen_bytes(from + at))); return;
    case FLOAT8S: EACH_VECTOR(at, count) save(to + at, half_of_float8(widen_bytes(from + at))); return;
    case NIBBLES:
      for (size_t run = 0; run < runs; run++) unpack_nibbles(from + run * RUN_SUB_SCALES / 2, encoding->multipliers, bytes + run * RUN_SUB_SCALES);
      break;
    case SIX_BITS:
    case SIGNED_SIX_BITS:
      for (size_t run = 0; run < runs; run++)
        unpack_six_bits(from + run * RUN_SUB_SCALES * 6 / 8, encoding->sub_scales == SIX_BITS ? 0 : 32, bytes + run * RUN_SUB_SCALES);
      break;
  }
  for (size_t at = 0; at < runs * RUN_SUB_SCALES; at += RUN_SUB_SCALES)
    scale_bytes(bytes + at, scales, SUPERBLOCK, steps ? steps + at : NULL, offset, to + at);
}

static __attribute__((noinline)) void unpack_header(const uint8_t *from, const Encoding *encoding, size_t blocks, Header *header) {
  const bool minima = has_minima(encoding->layout);
  const uint8_t *sub_scales = from + (encoding->super_scale ? SCALE_BYTES : 0) * (minima ? 2 : 1);
  read_sub_scales(encoding, from, sub_scales, blocks, NULL, *header->steps);
  if (minima)
    read_sub_scales(encoding, from + SCALE_BYTES, sub_scales + sub_scale_bytes(encoding, blocks), blocks, *header->steps, *header->minima);
}

/* Before block number `index` of `depth`: how many blocks follow until the next header, or to the end. */
INLINE size_t blocks_in_stretch(size_t index, size_t depth, const Layout layout) {
  return has_headers(layout) ? smaller(SUPERBLOCK, depth - index) : depth;
}

/* Returns the header's size. */
INLINE size_t read_header(const uint8_t *from, const Encoding *encoding, size_t blocks, Header *header, const Layout layout,
                          const Prefetching prefetching) {
  if (!has_headers(layout)) return 0;
  const size_t bytes = header_bytes(encoding, blocks);
  for (size_t line = 0; line < bytes; line += LINE) prefetch_line((uintptr_t)from + line, prefetching);
  unpack_header(from, encoding, blocks, header);
  return bytes;
}

/* For one vector of a panel's rows. `scales` is where its blocks end. */
INLINE Floats load_row_scales(const uint8_t *scales, int output, const Encoding *encoding) {
  switch (encoding->row_scales) {
    case NO_ROW_SCALES: return splat(1);
    case HALF_ROW_SCALES: return load_halves(scales + output * 2) * ROW_SCALE_UNIT;
    case FLOAT_ROW_SCALES: return load(scales + output * 4);
  }
  __builtin_unreachable();
}
