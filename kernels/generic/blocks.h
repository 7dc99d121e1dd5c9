/* Reading a panel's blocks. The codes are the same numbers in every encoding, so a sparse matrix gives exactly the
 * result of its dense form. */
#pragma once

#include "generic/vector.h"

enum { GROUPS = BLOCK / 4, TILE_WIDTH = TILE_PANELS * PANEL };
/* Bytes by which prefetches lead the reads: for one row, which reads several streams, for a tile, with one or two, and where
 * the processor reads_one_stream. */
enum { STREAM_AHEAD = 1024, TILE_AHEAD = 4096, LONE_STREAM_AHEAD = 8192 };

/* Where a panel's sums start. A strip's are [its tiles of panels, rows, TILE_WIDTH]. */
INLINE size_t panel_sums(size_t panel, size_t rows) { return panel / TILE_PANELS * rows * TILE_WIDTH + panel % TILE_PANELS * PANEL; }

/* A sound panel leaves `at` equal to `end`. A damaged one never does, and is not read past its matrix's slack. */
typedef struct {
  const uint8_t *at, *end;
} Reader;

INLINE Reader open_panel(const Matrix *matrix, size_t panel, size_t inputs) {
  if (!is_sparse(matrix->encoding)) {
    const size_t bytes = panel_bytes(matrix->encoding, inputs);
    return (Reader){matrix->data + panel * bytes, matrix->data + (panel + 1) * bytes - row_scale_bytes(matrix->encoding)};
  }
  uint64_t offsets[2];
  memcpy(offsets, matrix->data + panel * sizeof *offsets, sizeof offsets);
  if (offsets[0] >= offsets[1] || offsets[1] > matrix->bytes - SPARSE_SLACK) return (Reader){matrix->data + 1, matrix->data};
  return (Reader){matrix->data + offsets[0], matrix->data + offsets[1]};
}

/* AMD's processors follow one row's dense streams faster by themselves: prefetching slows them by up to a fifth. */
INLINE bool follows_streams_alone(void) {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

/* Zen 5 reads fastest from one stream that is prefetched far ahead and not kept in its caches: by a twentieth in int8, by a
 * tenth if sparse, and by a fifth with narrow codes, which its own prefetcher falls behind. Zen 4 does so for the last alone. */
INLINE bool reads_one_stream(Encoding encoding) {
  if (LANES < 16 || !follows_streams_alone() || !is_quantized(encoding)) return false;
#ifdef WITH_AVX_VNNI /* older compilers have no name for Zen 4's family */
  if (!__builtin_cpu_is("amdfam19h")) return true;
#endif
  return code_bits(encoding) < 8 && !is_sparse(encoding);
}

/* A sparse block has at most 3/4 of the dense size on average. Skipping any of its lines is worse than fetching none. */
INLINE size_t prefetched_bytes(const Encoding encoding) {
  return is_sparse(encoding) ? block_bytes(encoding) * 3 / 4 : block_bytes(encoding);
}

INLINE void prefetch_lone_block(const uint8_t *at, const Encoding encoding) {
  UNROLL for (size_t line = 0; line < prefetched_bytes(encoding); line += LINE)
    prefetch_to_read_once((uintptr_t)at + LONE_STREAM_AHEAD + line);
}

INLINE void prefetch_block(const uint8_t *at, const Encoding encoding, const size_t ahead) {
  UNROLL for (size_t line = 0; line < prefetched_bytes(encoding); line += LINE) prefetch((uintptr_t)at + ahead + line);
}

/* The next block in its dense layout: where it lies, or else spread into `spare`. */
INLINE const uint8_t *read_block(Reader *reader, const Encoding encoding, uint8_t *spare) {
  const uint8_t *block = reader->at;
  if (!is_sparse(encoding)) {
    reader->at += block_bytes(encoding);
    return block;
  }
  if (block >= reader->end) {
    reader->at = reader->end + 1;
    return memset(spare, 0, block_bytes(encoding));
  }
  const int bits = code_bits(encoding);
  memcpy(spare, block, SCALE_BYTES);
  Spreader spreader = start_spreading(block + SCALE_BYTES, bits);
  UNROLL for (int pair = 0; pair < bits / 2; pair++) spread(&spreader, pair, spare + SCALE_BYTES + 2 * LINE * pair, bits);
  reader->at = spreader.kept;
  return spare;
}

/* A line's bits from `lowest` on, moved down to bit `place` of a code. */
INLINE Words field(const uint8_t *from, const int line, const int lowest, const int width, const int place) {
  return (Words)load(from + line * LINE) >> (lowest - place) & 0x01010101u * (((1u << width) - 1) << place);
}

/* Most groups lie whole in the low bits of a line, and take one instruction. The others are made of the bits above. */
INLINE Words compact_codes(const uint8_t *from, const int group, const int bits) {
  if (bits == 6) {
    const int line = group / 4 * 3;
    if (group % 4 < 3) return field(from, line + group % 4, 0, 6, 0);
    return field(from, line, 6, 2, 0) | field(from, line + 1, 6, 2, 2) | field(from, line + 2, 6, 2, 4);
  }
  if (group < 5) return field(from, group, 0, 5, 0);
  const int line = 2 * (group - 5);
  if (group < 7) return field(from, line, 5, 3, 0) | field(from, line + 1, 6, 2, 3);
  return field(from, line, 5, 3, 0) | field(from, 1, 5, 1, 3) | field(from, 3, 5, 1, 4);
}

/* One vector of a block's codes for a group of 4 inputs, a byte each. `from` is that vector's place in the first line. */
INLINE Words group_codes(const uint8_t *from, const int group, const Encoding layout) {
  if (code_bits(layout) == 8) return (Words)load(from + group * LINE);
  if (is_compact(layout) && code_bits(layout) > 4) return compact_codes(from, group, code_bits(layout));
  const Words low = (Words)load(from + group / 2 * LINE) >> group % 2 * 4 & 0x0F0F0F0F;
  const int extra = code_bits(layout) - 4, at = group * extra % 8;
  if (!extra) return low;
  const Words high = (Words)load(from + (4 + group * extra / 8) * LINE);
  return low | ((at <= 4 ? high << ((4 - at) & 7) : high >> ((at - 4) & 7)) & 0x10101010u * ((1u << extra) - 1));
}

#ifdef WIDENING_GAIN
INLINE bool scales_while_widening(Encoding layout) { return is_compact(layout) && stays_short(code_bits(layout)); }
INLINE float row_scale_unit(Encoding layout) { return ROW_SCALE_UNIT / (scales_while_widening(layout) ? WIDENING_GAIN : 1); }
#else
INLINE float row_scale_unit(Encoding layout) {
  (void)layout;
  return ROW_SCALE_UNIT;
}
#endif

/* What turns the dot products of one vector of a block's outputs into their sums. */
typedef struct {
  Floats scales;
  Floats zero_points; /* over the offset of the codes, by which an input block's correction multiplies its sum */
  Ints whole_scales;  /* in place of `scales`, where widening applies them */
} Factors;

INLINE Factors block_factors(const uint8_t *block, const int output, const Encoding layout) {
#ifdef WIDENING_GAIN
  if (scales_while_widening(layout)) return (Factors){.whole_scales = load_widening_scales(block + output)};
#endif
  Factors factors = {.scales = is_compact(layout) ? load_bytes(block + output) : load_halves(block + output * 2)};
  if (has_zero_points(layout))
    factors.zero_points = load_halves(block + codes_end(layout) + output * 2) * (1.0f / (float)(1 << (code_bits(layout) - 1)));
  return factors;
}

/* Every quantized output is one chain of these in input order, so no choice of loops changes its value. */
INLINE void add_block(float *sums, Ints dots, Factors factors, float input_scale, int32_t correction, const Encoding layout) {
  const int bits = code_bits(layout);
#ifdef WIDENING_GAIN
  if (scales_while_widening(layout)) {
    save(sums, multiply_add(to_floats(dot_finish_scaled(dots, factors.whole_scales)), splat(input_scale), load(sums)));
    return;
  }
#endif
  Floats products = to_floats(dot_finish(dots, bits));
  if (has_zero_points(layout))
    products = multiply_add(factors.zero_points, to_floats(dot_finish(dot_start(correction, bits), bits)), products);
  save(sums, multiply_add(products, factors.scales * input_scale, load(sums)));
}
