/* The inner loops of a matrix product: R rows by P panels, with R, P and the encoding known at compile time.
 * Every output is one chain of multiply-adds in input order, so the tile's shape never changes its value. */
#pragma once

#include "generic/vector.h"

enum { MOST_ROWS = 6, TASK_WIDTH = ROW_PANELS * PANEL, MOST_VECTORS = ROW_PANELS * PANEL_VECTORS };
enum { STREAM_AHEAD = 1024 }; /* bytes by which one row's prefetches lead its reads */

typedef struct {
  const uint8_t *panels[ROW_PANELS];
  const void *x;              /* the first row's first input */
  size_t depth, row_stride;   /* in blocks if quantized, and else in floats */
  float *sums;                /* [R, TASK_WIDTH]; a quantized tile adds to them */
  uintptr_t ahead[TILE_PANELS]; /* several rows: where to prefetch next, and how many lines with each block */
  size_t lines;
} Tile;

/* AMD's processors follow streams faster by themselves: prefetching there slows decoding by up to a fifth. */
INLINE bool streams_need_prefetching(void) {
#if defined(__x86_64__)
  return !__builtin_cpu_is("amd");
#else
  return true;
#endif
}

INLINE void prefetch_stream(const uint8_t *from, const size_t bytes) {
  UNROLL for (size_t line = 0; line < bytes; line += LINE) prefetch((uintptr_t)from + STREAM_AHEAD + line);
}

INLINE void add_block(float *sums, Ints dots, Floats scales, const InputBlock *x, const int bits) {
  save(sums, multiply_add(to_floats(dot_finish(dots, x->correction, bits)), scales * x->scale, load(sums)));
}

/* One vector of a block's codes for a group of 4 inputs, a byte each. `from` is that vector's place in the first line. */
INLINE Words group_codes(const uint8_t *from, const int group, const Encoding layout) {
  if (layout == INT8) return (Words)load(from + group * LINE);
  const Words low = (Words)load(from + group / 2 * LINE) >> group % 2 * 4 & 0x0F0F0F0F;
  const int extra = code_bits(layout) - 4, at = group * extra % 8;
  if (!extra) return low;
  const Words high = (Words)load(from + (4 + group * extra / 8) * LINE);
  return low | ((at <= 4 ? high << ((4 - at) & 7) : high >> ((at - 4) & 7)) & 0x10101010u * ((1u << extra) - 1));
}

/* Codes of `bits` bits may have been widened to INT8's layout. */
INLINE void quantized_tile(const Tile *tile, const int R, const int P, const Encoding layout, const int bits,
                           const bool streaming) {
  const int V = P * PANEL_VECTORS;
  const size_t blocks = tile->row_stride, stride = block_bytes(layout), end = tile->depth * stride;
  const bool prefetching = streams_need_prefetching();
  const size_t fetch_step = tile->lines * LINE;
  const InputBlock *x = tile->x;
  float *restrict sums = tile->sums;
  const uint8_t *panels[ROW_PANELS];
  UNROLL for (int p = 0; p < P; p++) panels[p] = tile->panels[p];

  for (size_t at = 0, fetched = 0; at < end; at += stride, x++) {
    if (streaming) {
      UNROLL for (int p = 0; p < P; p++)
        if (prefetching) prefetch_stream(panels[p] + at, stride);
    } else if (fetch_step) {
      for (const size_t until = fetched + fetch_step; fetched < until; fetched += LINE)
        UNROLL for (int p = 0; p < TILE_PANELS; p++) prefetch(tile->ahead[p] + fetched);
    }

    Ints dots[MOST_ROWS][MOST_VECTORS];
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < V; v++) dots[r][v] = dot_start(x[r * blocks].correction, bits);
    UNROLL for (int step = 0; step < BLOCK / 8; step++)
      UNROLL for (int v = 0; v < V; v++) {
        const uint8_t *codes = panels[v / PANEL_VECTORS] + at + SCALE_BYTES + v % PANEL_VECTORS * sizeof(Words);
        const Words first = group_codes(codes, 2 * step, layout), second = group_codes(codes, 2 * step + 1, layout);
        UNROLL for (int r = 0; r < R; r++)
          dots[r][v] = dot_step(dots[r][v], first, second, x[r * blocks].codes + 8 * step, bits);
      }

    UNROLL for (int v = 0; v < V; v++) {
      const Floats scales = load_halves(panels[v / PANEL_VECTORS] + at + v % PANEL_VECTORS * LANES * 2);
      UNROLL for (int r = 0; r < R; r++)
        add_block(sums + r * TASK_WIDTH + v * LANES, dots[r][v], scales, x + r * blocks, bits);
    }
  }
}

INLINE void float_tile(const Tile *tile, const int R, const int P, const Encoding encoding) {
  const int V = P * PANEL_VECTORS;
  const size_t item = encoding == FLOAT32 ? 4 : 2, inputs = tile->depth;
  const float *x = tile->x;
  const bool prefetching = R > 1 || streams_need_prefetching();
  Floats sums[MOST_ROWS][MOST_VECTORS];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) sums[r][v] = (Floats){0};

  for (size_t k = 0; k < inputs; k++) {
    if (prefetching) /* apart from the loads: across a branch, Clang carries float16 values one by one */
      UNROLL for (int p = 0; p < P; p++) prefetch((uintptr_t)tile->panels[p] + k * PANEL * item + STREAM_AHEAD);
    Floats weights[MOST_VECTORS];
    UNROLL for (int v = 0; v < V; v++) {
      const uint8_t *from = tile->panels[v / PANEL_VECTORS] + (k * PANEL + v % PANEL_VECTORS * LANES) * item;
      weights[v] = encoding == FLOAT32 ? load(from) : load_halves(from);
    }
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = multiply_add(weights[v], splat(x[r * inputs + k]), sums[r][v]);
  }
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) save(tile->sums + r * TASK_WIDTH + v * LANES, sums[r][v]);
}

typedef enum { FLOATS, HALVES, NIBBLES, BYTES, BYTES_OF_4_BITS, BYTES_OF_6_BITS } TileKind;

INLINE void any_tile(const Tile *tile, const int R, TileKind kind) {
  if (R > (kind <= HALVES ? FLOAT_ROWS : TILE_ROWS)) return;
  switch (kind) {
    case FLOATS: float_tile(tile, R, TILE_PANELS, FLOAT32); break;
    case HALVES: float_tile(tile, R, TILE_PANELS, FLOAT16); break;
    case NIBBLES: quantized_tile(tile, R, TILE_PANELS, INT4, 4, false); break;
    case BYTES: quantized_tile(tile, R, TILE_PANELS, INT8, 8, false); break;
    case BYTES_OF_4_BITS: quantized_tile(tile, R, TILE_PANELS, INT8, 4, false); break;
    case BYTES_OF_6_BITS: quantized_tile(tile, R, TILE_PANELS, INT8, 6, false); break;
  }
}

/* Dense panels, straight from memory. */
static void run_single_row(const Tile *tile, Encoding encoding) {
  switch (encoding) {
    case FLOAT32: float_tile(tile, 1, ROW_PANELS, FLOAT32); break;
    case FLOAT16: float_tile(tile, 1, ROW_PANELS, FLOAT16); break;
    case INT4: quantized_tile(tile, 1, ROW_PANELS, INT4, 4, true); break;
    case INT5: quantized_tile(tile, 1, ROW_PANELS, INT5, 5, true); break;
    case INT6: quantized_tile(tile, 1, ROW_PANELS, INT6, 6, true); break;
    default: quantized_tile(tile, 1, ROW_PANELS, INT8, 8, true); break;
  }
}

static void run_tile(const Tile *tile, size_t rows, TileKind kind) {
  switch (rows) {
    case 1: any_tile(tile, 1, kind); break;
    case 2: any_tile(tile, 2, kind); break;
    case 3: any_tile(tile, 3, kind); break;
    case 4: any_tile(tile, 4, kind); break;
    case 5: any_tile(tile, 5, kind); break;
    default: any_tile(tile, 6, kind); break;
  }
}
