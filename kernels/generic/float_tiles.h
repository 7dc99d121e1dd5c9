/* Rows times float panels. Every output is one chain of multiply-adds in input order, whatever the tile's shape. */
#pragma once

#include "generic/sums.h"

/* sums[R, TILE_WIDTH] for x[R, inputs] and P panels. */
INLINE void float_tile(const uint8_t *const panels[], const float *x, size_t inputs, float *to, const int R, const int P,
                       const Layout layout) {
  const int V = P * PANEL_VECTORS;
  const size_t item = layout == FLOAT32 ? 4 : 2;
  const bool prefetching = R > 1 || !follows_streams_alone();
  Floats sums[FLOAT_ROWS][ROW_PANELS * PANEL_VECTORS];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) sums[r][v] = (Floats){0};

  for (size_t k = 0; k < inputs; k++) {
    if (prefetching) /* apart from the loads: across a branch, Clang carries float16 values one by one */
      UNROLL for (int p = 0; p < P; p++) prefetch((uintptr_t)panels[p] + k * PANEL * item + STREAM_AHEAD);
    Floats weights[ROW_PANELS * PANEL_VECTORS];
    UNROLL for (int v = 0; v < V; v++) {
      const uint8_t *from = panels[v / PANEL_VECTORS] + (k * PANEL + v % PANEL_VECTORS * LANES) * item;
      weights[v] = layout == FLOAT32 ? load(from) : load_halves(from);
    }
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = multiply_add(weights[v], splat(x[r * inputs + k]), sums[r][v]);
  }
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) save(to + r * TILE_WIDTH + v * LANES, sums[r][v]);
}

INLINE void any_float_tile(const uint8_t *const panels[], const float *x, size_t inputs, float *sums, const int R,
                           const int P, Layout layout) {
  if (R > FLOAT_ROWS) return;
  if (layout == FLOAT32)
    float_tile(panels, x, inputs, sums, R, P, FLOAT32);
  else
    float_tile(panels, x, inputs, sums, R, P, FLOAT16);
}

/* The sums of x[rows, inputs] and a strip of `count` panels. */
static void multiply_floats(const Reader *readers, size_t count, const float *x, size_t rows, size_t inputs, float *sums,
                            Layout layout) {
  const uint8_t *panels[ROW_PANELS]; /* past the last, a tile repeats the first, and those sums go unused */
  for (size_t p = 0; p < ROW_PANELS; p++) panels[p] = readers[p < count ? p : 0].at;
  if (rows == 1 && count == ROW_PANELS) {
    any_float_tile(panels, x, inputs, sums, 1, ROW_PANELS, layout);
    return;
  }
  const size_t height = divide_up(rows, divide_up(rows, FLOAT_ROWS));
  for (size_t p = 0; p < count; p += TILE_PANELS)
    for (size_t row = 0; row < rows; row += height) {
      const float *from = x + row * inputs;
      float *to = sums + panel_sums(p, rows) + row * TILE_WIDTH;
      switch (smaller(height, rows - row)) {
        case 1: any_float_tile(panels + p, from, inputs, to, 1, TILE_PANELS, layout); break;
        case 2: any_float_tile(panels + p, from, inputs, to, 2, TILE_PANELS, layout); break;
        case 3: any_float_tile(panels + p, from, inputs, to, 3, TILE_PANELS, layout); break;
        case 4: any_float_tile(panels + p, from, inputs, to, 4, TILE_PANELS, layout); break;
        case 5: any_float_tile(panels + p, from, inputs, to, 5, TILE_PANELS, layout); break;
        default: any_float_tile(panels + p, from, inputs, to, 6, TILE_PANELS, layout); break;
      }
    }
}
