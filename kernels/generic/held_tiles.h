/* Tiles in which a block's codes are unpacked once and held while every row passes: in registers where there are 32. */
#pragma once

#include "generic/blocks.h"

enum { FEW_ROWS = 1, FEW_ROWS_PANELS = TILE_PANELS }; /* a few rows run as many do */
enum { HELD_VECTORS = 2 }; /* of outputs, which share each load of the inputs */

typedef struct {
  Words codes[HELD_VECTORS][GROUPS];
  Factors factors[HELD_VECTORS];
} HeldWeights;

/* Adds the products of R rows and V held vectors to sums[R, TILE_WIDTH]. */
INLINE void quantized_tile(const HeldWeights *held, const InputBlock *restrict x, float *restrict sums, const int R,
                           const int V, const Encoding layout) {
  const int bits = code_bits(layout);
  Ints dots[TILE_ROWS][HELD_VECTORS];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) dots[r][v] = dot_start(x[r].correction, bits);
  UNROLL for (int group = 0; group < GROUPS; group += 2)
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < V; v++)
        dots[r][v] = dot_step(dots[r][v], held->codes[v][group], held->codes[v][group + 1], x[r].codes + 4 * group, layout);
  UNROLL for (int r = 0; r < R; r++) {
    const float scale = x[r].scale; /* read before the stores, which the compiler fears may change them */
    const int32_t correction = x[r].correction;
    UNROLL for (int v = 0; v < V; v++)
      add_block(sums + r * TILE_WIDTH + v * LANES, dots[r][v], held->factors[v], scale, correction, layout);
  }
}

/* One block of P panels, for every row. */
INLINE void multiply_block(const uint8_t *const blocks[], const InputBlock *x, size_t rows, float *sums, const int P,
                           const Encoding layout) {
  const int V = P * PANEL_VECTORS < HELD_VECTORS ? P * PANEL_VECTORS : HELD_VECTORS;
  UNROLL for (int first = 0; first < P * PANEL_VECTORS; first += V) {
    HeldWeights held;
    UNROLL for (int v = 0; v < V; v++) {
      const uint8_t *block = blocks[(first + v) / PANEL_VECTORS];
      const int output = (first + v) % PANEL_VECTORS * LANES;
      held.factors[v] = block_factors(block, output, layout);
      UNROLL for (int group = 0; group < GROUPS; group++)
        held.codes[v][group] = group_codes(block + codes_start(layout) + output * 4, group, layout);
    }
    size_t row = 0;
    NO_UNROLL for (; row < rows % TILE_ROWS; row++)
      quantized_tile(&held, x + row, sums + row * TILE_WIDTH + first * LANES, 1, V, layout);
    NO_UNROLL for (; row < rows; row += TILE_ROWS)
      quantized_tile(&held, x + row, sums + row * TILE_WIDTH + first * LANES, TILE_ROWS, V, layout);
  }
}

INLINE void multiply_panels(Reader *readers, const InputBlock *x, size_t rows, size_t depth, float *sums, const int P,
                            const Encoding encoding) {
  _Alignas(64) uint8_t spare[TILE_PANELS][LINE + PANEL * BLOCK];
  const bool alone = P == 1 && reads_one_stream(encoding);
  Reader own[TILE_PANELS]; /* a copy stays in registers */
  UNROLL for (int p = 0; p < P; p++) own[p] = readers[p];
  for (const InputBlock *end = x + depth * rows; x < end; x += rows) {
    const uint8_t *blocks[TILE_PANELS];
    UNROLL for (int p = 0; p < P; p++) {
      if (alone)
        prefetch_lone_block(own[p].at, encoding);
      else
        prefetch_block(own[p].at, encoding, TILE_AHEAD);
      blocks[p] = read_block(own + p, encoding, spare[p] + LINE - SCALE_BYTES);
    }
    multiply_block(blocks, x, rows, sums, P, dense_layout(encoding));
  }
  UNROLL for (int p = 0; p < P; p++) readers[p] = own[p];
}

INLINE void multiply_encoded(Reader *readers, size_t panels, const InputBlock *x, size_t rows, size_t depth, float *sums,
                             const Encoding encoding) {
  size_t p = 0;
  for (; p + TILE_PANELS <= panels; p += TILE_PANELS)
    multiply_panels(readers + p, x, rows, depth, sums + p * PANEL, TILE_PANELS, encoding);
  for (; TILE_PANELS > 1 && p < panels; p++) multiply_panels(readers + p, x, rows, depth, sums + p * PANEL, 1, encoding);
}
