/* Tiles for 16 registers, which cannot hold a block's codes. They hold the dot products of up to five rows, and each group
 * of codes is read as it is needed. */
#pragma once

#include "generic/blocks.h"

/* One tile takes so few rows, and they wait for memory, which serves several streams faster than one. */
enum { FEW_ROWS = 5, FEW_ROWS_PANELS = 3 };
_Static_assert((int)FEW_ROWS_PANELS <= (int)ROW_PANELS, "no strip is wider than that of one row");

/* What the first tile of a block leaves for the others, so that they need not unpack it again. */
typedef struct {
  Words codes[GROUPS][PANEL_VECTORS]; /* laid out as INT8's lines are, and not needed for those */
  Factors factors[PANEL_VECTORS];
} Unpacked;

typedef enum { ONLY_TILE, FIRST_TILE, LATER_TILE } Turn;

/* Adds the products of R rows and a block to sums[R, TILE_WIDTH]. */
INLINE void direct_tile(const uint8_t *block, Unpacked *unpacked, const Turn turn, const InputBlock *restrict x,
                        float *restrict sums, const int R, const Encoding layout) {
  __asm__ volatile("" : : "r"(unpacked) : "memory"); /* or the compiler loads for several tiles at once, and must spill */
  const bool narrow = code_bits(layout) < 8, copied = narrow && turn == LATER_TILE;
  Ints dots[FEW_ROWS][PANEL_VECTORS];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) dots[r][v] = dot_start(x[r].correction, code_bits(layout));
  UNROLL for (int group = 0; group < GROUPS; group += 2) {
    Words codes[PANEL_VECTORS][2];
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
      UNROLL for (int i = 0; i < 2; i++) {
        const uint8_t *packed = block + codes_start(layout) + v * sizeof(Words);
        codes[v][i] = copied ? unpacked->codes[group + i][v] : group_codes(packed, group + i, layout);
        if (narrow && turn == FIRST_TILE) unpacked->codes[group + i][v] = codes[v][i];
      }
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
        dots[r][v] = dot_step(dots[r][v], codes[v][0], codes[v][1], x[r].codes + 4 * group, layout);
  }
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
    const Factors factors = turn == LATER_TILE ? unpacked->factors[v] : block_factors(block, v * LANES, layout);
    if (turn == FIRST_TILE) unpacked->factors[v] = factors;
    UNROLL for (int r = 0; r < R; r++)
      add_block(sums + r * TILE_WIDTH + v * LANES, dots[r][v], factors, x[r].scale, x[r].correction, layout);
  }
}

INLINE void multiply_in_tiles(const uint8_t *block, const InputBlock *x, size_t rows, float *sums, const Encoding layout) {
  Unpacked unpacked;
  direct_tile(block, &unpacked, FIRST_TILE, x, sums, TILE_ROWS, layout);
  size_t row = TILE_ROWS;
  NO_UNROLL for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
    direct_tile(block, &unpacked, LATER_TILE, x + row, sums + row * TILE_WIDTH, TILE_ROWS, layout);
  if (row + 2 <= rows) {
    direct_tile(block, &unpacked, LATER_TILE, x + row, sums + row * TILE_WIDTH, 2, layout);
    row += 2;
  }
  if (row < rows) direct_tile(block, &unpacked, LATER_TILE, x + row, sums + row * TILE_WIDTH, 1, layout);
}

/* R is the count of rows if one tile takes them all, and otherwise 0. */
INLINE void multiply_panels(Reader *readers, size_t panels, const InputBlock *x, size_t rows, size_t depth, float *sums,
                            const int R, const Encoding encoding) {
  _Alignas(64) uint8_t spare[LINE + PANEL * BLOCK];
  for (const InputBlock *end = x + depth * rows; x < end; x += rows)
    NO_UNROLL for (size_t p = 0; p < panels; p++) {
      prefetch_block(readers[p].at, encoding, R ? STREAM_AHEAD : TILE_AHEAD);
      const uint8_t *block = read_block(readers + p, encoding, spare + LINE - SCALE_BYTES);
      if (R)
        direct_tile(block, NULL, ONLY_TILE, x, sums + panel_sums(p, rows), R, dense_layout(encoding));
      else
        multiply_in_tiles(block, x, rows, sums + panel_sums(p, rows), dense_layout(encoding));
    }
}

INLINE void multiply_encoded(Reader *readers, size_t panels, const InputBlock *x, size_t rows, size_t depth, float *sums,
                             const Encoding encoding) {
  switch (rows) {
    case 1: multiply_panels(readers, panels, x, 1, depth, sums, 1, encoding); break;
    case 2: multiply_panels(readers, panels, x, 2, depth, sums, 2, encoding); break;
    case 3: multiply_panels(readers, panels, x, 3, depth, sums, 3, encoding); break;
    case 4: multiply_panels(readers, panels, x, 4, depth, sums, 4, encoding); break;
    case 5: multiply_panels(readers, panels, x, 5, depth, sums, 5, encoding); break;
    default: multiply_panels(readers, panels, x, rows, depth, sums, 0, encoding); break;
  }
}
