/* Tiles for 16 registers, which cannot hold a block's values. They hold the dot products of up to five rows, and each group
 * of values is read as it is needed. */
#pragma once

#include "generic/sums.h"

/* One tile takes so few rows, and they wait for memory, which serves several streams faster than one. */
enum { FETCHES_WHILE_MULTIPLYING = false };
enum { FEW_ROWS = 5, FEW_ROWS_PANELS = 3 };
_Static_assert((int)FEW_ROWS_PANELS <= (int)ROW_PANELS, "no strip is wider than that of one row");

/* What the first tile of a block leaves for the others, so that they need not unpack it again. */
typedef struct {
  Words values[GROUPS][PANEL_VECTORS]; /* laid out as INT8's lines are, and not needed for those */
  Factors factors[PANEL_VECTORS];
} Unpacked;

typedef enum { ONLY_TILE, FIRST_TILE, LATER_TILE } Turn;

INLINE void direct_step(const Block *block, Unpacked *unpacked, const Turn turn, const InputBlock *restrict x,
                        Floats weighed[][PANEL_VECTORS], float *restrict sums, const int R, const int step, const Layout layout) {
  const bool narrow = code_bits(layout) < 8, copied = narrow && turn == LATER_TILE;
  Ints dots[FEW_ROWS][PANEL_VECTORS];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) dots[r][v] = dot_start(input_at(x, r, layout)->extras[step].correction, layout);
  UNROLL for (int group = first_group(step, layout); group < first_group(step + 1, layout); group += 2) {
    Words values[PANEL_VECTORS][2];
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
      UNROLL for (int i = 0; i < 2; i++) {
        values[v][i] = copied ? unpacked->values[group + i][v] : group_values(block, v * LANES, group + i, layout);
        if (narrow && turn == FIRST_TILE) unpacked->values[group + i][v] = values[v][i];
      }
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
        dots[r][v] = dot_step(dots[r][v], values[v][0], values[v][1], input_at(x, r, layout)->codes + 4 * group, layout);
  }
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
    if (turn == FIRST_TILE && !step) unpacked->factors[v] = block_factors(block, v * LANES, layout);
    const Factors factors = turn == ONLY_TILE ? block_factors(block, v * LANES, layout) : unpacked->factors[v];
    UNROLL for (int r = 0; r < R; r++) {
      weighed[r][v] = weigh_dots(weighed[r][v], dots[r][v], &factors, step, layout);
      if (step + 1 == steps_in_block(layout))
        add_block(sums + r * TILE_WIDTH + v * LANES, weighed[r][v], &factors, input_factors(input_at(x, r, layout), layout), layout);
    }
  }
}

/* Adds the products of R rows and a block to sums[R, TILE_WIDTH]. */
INLINE void direct_tile(const Block *block, Unpacked *unpacked, const Turn turn, const InputBlock *restrict x,
                        float *restrict sums, const int R, const Layout layout) {
  __asm__ volatile("" : : "r"(unpacked) : "memory"); /* or the compiler loads for several tiles at once, and must spill */
  Floats weighed[FEW_ROWS][PANEL_VECTORS] = {0};
  /* Not a loop, which Clang 16 would not unroll. */
  direct_step(block, unpacked, turn, x, weighed, sums, R, 0, layout);
  if (steps_in_block(layout) == 2) direct_step(block, unpacked, turn, x, weighed, sums, R, 1, layout);
}

INLINE void multiply_in_tiles(const Block *block, const InputBlock *x, size_t rows, float *sums, const Layout layout) {
  Unpacked unpacked;
  direct_tile(block, &unpacked, FIRST_TILE, x, sums, TILE_ROWS, layout);
  size_t row = TILE_ROWS;
  NO_UNROLL for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
    direct_tile(block, &unpacked, LATER_TILE, input_at(x, row, layout), sums + row * TILE_WIDTH, TILE_ROWS, layout);
  if (row + 2 <= rows) {
    direct_tile(block, &unpacked, LATER_TILE, input_at(x, row, layout), sums + row * TILE_WIDTH, 2, layout);
    row += 2;
  }
  if (row < rows) direct_tile(block, &unpacked, LATER_TILE, input_at(x, row, layout), sums + row * TILE_WIDTH, 1, layout);
}

/* R is the count of rows if one tile takes them all, and otherwise 0. */
INLINE void multiply_panels(const Strip *strip, float *sums, const int R, const Layout layout) {
  _Alignas(64) uint8_t spare[LINE + PANEL * BLOCK];
  const Prefetching prefetching = R ? STREAM_PREFETCH : TILE_PREFETCH;
  const size_t rows = R ? (size_t)R : strip->rows, panels = strip->panels;
  Reader *const readers = strip->readers;
  const InputBlock *x = strip->x;
  Header headers[ROW_PANELS];
  for (size_t done = 0, count; done < strip->depth; done += count) {
    count = blocks_in_stretch(done, strip->depth, layout);
    NO_UNROLL for (size_t p = 0; p < panels; p++)
      readers[p].at += read_header(readers[p].at, strip->encoding, count, headers + p, layout, prefetching);
    const Words table = load_table(strip->encoding, layout);
    for (size_t index = 0; index < count; index++, x = input_at(x, rows, layout))
      NO_UNROLL for (size_t p = 0; p < panels; p++) {
        prefetch_block(readers[p].at, layout, prefetching);
        const Block block = {read_block(readers + p, layout, spare + LINE - SCALE_BYTES), headers + p, index, table};
        if (R)
          direct_tile(&block, NULL, ONLY_TILE, x, sums + panel_sums(p, rows), R, dense_layout(layout));
        else
          multiply_in_tiles(&block, x, rows, sums + panel_sums(p, rows), dense_layout(layout));
      }
  }
}

INLINE void multiply_tiles(const Strip *strip, float *sums, const Layout layout) {
  _Static_assert(FEW_ROWS == 5, "a case for each");
  if (strip->rows > FEW_ROWS) multiply_panels(strip, sums, 0, layout);
  if (strip->rows == 1) multiply_panels(strip, sums, 1, layout);
  if (strip->rows == 2) multiply_panels(strip, sums, 2, layout);
  if (strip->rows == 3) multiply_panels(strip, sums, 3, layout);
  if (strip->rows == 4) multiply_panels(strip, sums, 4, layout);
  if (strip->rows == 5) multiply_panels(strip, sums, 5, layout);
}
