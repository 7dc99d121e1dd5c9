/* The inner loops of a matrix product: R rows by P panels, with R, P and the encoding known at compile time.
 * Every output is one chain of multiply-adds in input order, so the tile's shape never changes its value. */
#pragma once

#include "generic/vector.h"

enum { MOST_ROWS = 6, TASK_WIDTH = ROW_PANELS * PANEL, MOST_VECTORS = ROW_PANELS * PANEL_VECTORS, LINE = 64 };
enum { STREAM_AHEAD = 1024 }; /* bytes by which one row's prefetches lead its reads */

typedef struct {
  const uint8_t *panels[ROW_PANELS];
  const void *x; /* the first prepared row */
  size_t inputs;
  float *sums;     /* [R, TASK_WIDTH] */
  uintptr_t ahead; /* several rows: where to prefetch next, and how many lines for each block */
  size_t lines;
} Tile;

INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

INLINE void save_sums(const Tile *tile, Floats sums[MOST_ROWS][MOST_VECTORS], const int R, const int V) {
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) save(tile->sums + r * TASK_WIDTH + v * LANES, sums[r][v]);
}

INLINE void quantized_tile(const Tile *tile, const int R, const int P, const Encoding encoding) {
  const int V = P * PANEL_VECTORS, bits = code_bits(encoding);
  const size_t blocks = divide_up(tile->inputs, BLOCK), stride = block_bytes(encoding);
  const InputBlock *x = tile->x;
  uintptr_t ahead = tile->ahead;
  Floats sums[MOST_ROWS][MOST_VECTORS];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) sums[r][v] = (Floats){0};

  for (size_t at = 0; at < blocks * stride; at += stride, x++) {
    if (P == ROW_PANELS && R == 1) {
      UNROLL for (int p = 0; p < P; p++)
        UNROLL for (size_t line = 0; line < stride; line += LINE)
          prefetch((uintptr_t)tile->panels[p] + at + STREAM_AHEAD + line);
    } else {
      for (size_t line = 0; line < tile->lines; line++, ahead += LINE) prefetch(ahead);
    }

    Ints dots[MOST_ROWS][MOST_VECTORS];
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < V; v++) dots[r][v] = dot_start(x[r * blocks].correction, bits);
    UNROLL for (int step = 0; step < BLOCK / 8; step++)
      UNROLL for (int v = 0; v < V; v++) {
        const uint8_t *codes = tile->panels[v / PANEL_VECTORS] + at + SCALE_BYTES + step * PANEL * bits +
                               v % PANEL_VECTORS * sizeof(Words);
        const Words packed = (Words)load(codes);
        const Words first = bits == 4 ? packed & 0x0F0F0F0F : packed;
        const Words second = bits == 4 ? packed >> 4 & 0x0F0F0F0F : (Words)load(codes + 4 * PANEL);
        UNROLL for (int r = 0; r < R; r++)
          dots[r][v] = dot_step(dots[r][v], first, second, x[r * blocks].codes + 8 * step, bits);
      }

    UNROLL for (int v = 0; v < V; v++) {
      const Floats scales = load_halves(tile->panels[v / PANEL_VECTORS] + at + v % PANEL_VECTORS * LANES * 2);
      UNROLL for (int r = 0; r < R; r++) {
        const Floats dot = to_floats(dot_finish(dots[r][v], x[r * blocks].correction, bits));
        sums[r][v] = multiply_add(dot, scales * x[r * blocks].scale, sums[r][v]);
      }
    }
  }
  save_sums(tile, sums, R, V);
}

INLINE void float_tile(const Tile *tile, const int R, const int P, const Encoding encoding) {
  const int V = P * PANEL_VECTORS;
  const size_t item = encoding == FLOAT32 ? 4 : 2, inputs = tile->inputs;
  const float *x = tile->x;
  Floats sums[MOST_ROWS][MOST_VECTORS];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) sums[r][v] = (Floats){0};

  for (size_t k = 0; k < inputs; k++) {
    Floats weights[MOST_VECTORS];
    UNROLL for (int v = 0; v < V; v++) {
      const uint8_t *from = tile->panels[v / PANEL_VECTORS] + (k * PANEL + v % PANEL_VECTORS * LANES) * item;
      if (v % PANEL_VECTORS == 0) prefetch((uintptr_t)from + STREAM_AHEAD);
      weights[v] = encoding == FLOAT32 ? load(from) : load_halves(from);
    }
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = multiply_add(weights[v], splat(x[r * inputs + k]), sums[r][v]);
  }
  save_sums(tile, sums, R, V);
}

INLINE void encoded_tile(const Tile *tile, const int R, const int P, Encoding encoding) {
  switch (encoding) {
    case FLOAT32: if (R <= FLOAT_ROWS) float_tile(tile, R, P, FLOAT32); break;
    case FLOAT16: if (R <= FLOAT_ROWS) float_tile(tile, R, P, FLOAT16); break;
    case INT8: if (R <= TILE_ROWS) quantized_tile(tile, R, P, INT8); break;
    case INT4: if (R <= TILE_ROWS) quantized_tile(tile, R, P, INT4); break;
  }
}

static void run_single_row(const Tile *tile, Encoding encoding) { encoded_tile(tile, 1, ROW_PANELS, encoding); }

static void run_tile(const Tile *tile, size_t rows, Encoding encoding) {
  switch (rows) {
    case 1: encoded_tile(tile, 1, TILE_PANELS, encoding); break;
    case 2: encoded_tile(tile, 2, TILE_PANELS, encoding); break;
    case 3: encoded_tile(tile, 3, TILE_PANELS, encoding); break;
    case 4: encoded_tile(tile, 4, TILE_PANELS, encoding); break;
    case 5: encoded_tile(tile, 5, TILE_PANELS, encoding); break;
    default: encoded_tile(tile, 6, TILE_PANELS, encoding); break;
  }
}
