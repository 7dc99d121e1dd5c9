/* Tiles in which a block's values are unpacked once and held while every row passes: in registers where there are 32. */
#pragma once

#include "generic/sums.h"

enum { FEW_ROWS = 1, FEW_ROWS_PANELS = TILE_PANELS }; /* a few rows run as many do */
enum { FETCHES_WHILE_MULTIPLYING = PANEL_VECTORS == 1 };
enum { HELD_VECTORS = 2 }; /* of outputs, which share each load of the inputs */

typedef struct {
  Words values[HELD_VECTORS][GROUPS];
  Factors factors[HELD_VECTORS];
} HeldWeights;

/* Two steps need more registers for their factors and their sums. */
INLINE int tile_rows(const Layout layout) { return steps_in_block(layout) == 2 && TILE_ROWS > 2 ? 2 : TILE_ROWS; }

/* Adds the products of R rows and V held vectors to sums[R, TILE_WIDTH]. */
INLINE void quantized_tile(const HeldWeights *held, const InputBlock *restrict x, float *restrict sums, const int R,
                           const int V, const Layout layout) {
  Floats weighed[TILE_ROWS][HELD_VECTORS] = {0};
  UNROLL for (int step = 0; step < steps_in_block(layout); step++) {
    Ints dots[TILE_ROWS][HELD_VECTORS];
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < V; v++) dots[r][v] = dot_start(input_at(x, r, layout)->extras[step].correction, layout);
    UNROLL for (int group = first_group(step, layout); group < first_group(step + 1, layout); group += 2)
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < V; v++)
          dots[r][v] = dot_step(dots[r][v], held->values[v][group], held->values[v][group + 1], input_at(x, r, layout)->codes + 4 * group, layout);
    UNROLL for (int r = 0; r < R; r++) {
      const InputFactors input = input_factors(input_at(x, r, layout), layout);
      UNROLL for (int v = 0; v < V; v++) {
        weighed[r][v] = weigh_dots(weighed[r][v], dots[r][v], held->factors + v, step, layout);
        if (step + 1 == steps_in_block(layout)) add_block(sums + r * TILE_WIDTH + v * LANES, weighed[r][v], held->factors + v, input, layout);
      }
    }
  }
}

/* Each tile fetches one line that finishing will touch. All together, they would have to wait for one another. */
typedef struct {
  uintptr_t line;
  size_t stride;
} Fetching;

INLINE Fetching fetching_in(const Strip *strip, size_t block, const float *sums, const Layout layout) {
  const size_t R = (size_t)tile_rows(layout);
  if (block / R >= strip->column_count) return (Fetching){(uintptr_t)sums, 0};
  return (Fetching){strip->columns[block / R] + block % R * strip->stride, R * strip->stride};
}

/* One block of P panels, for every row. */
INLINE void multiply_block(const Block blocks[], const InputBlock *x, size_t rows, float *sums, Fetching fetching, const int P,
                           const Layout layout) {
  const int V = P * PANEL_VECTORS < HELD_VECTORS ? P * PANEL_VECTORS : HELD_VECTORS, R = tile_rows(layout);
  UNROLL for (int first = 0; first < P * PANEL_VECTORS; first += V) {
    HeldWeights held;
    UNROLL for (int v = 0; v < V; v++) {
      const Block *block = blocks + (first + v) / PANEL_VECTORS;
      const int output = (first + v) % PANEL_VECTORS * LANES;
      held.factors[v] = block_factors(block, output, layout);
      UNROLL for (int group = 0; group < GROUPS; group++) held.values[v][group] = group_values(block, output, group, layout);
    }
    size_t row = 0;
    NO_UNROLL for (; row < rows % R; row++)
      quantized_tile(&held, input_at(x, row, layout), sums + row * TILE_WIDTH + first * LANES, 1, V, layout);
    NO_UNROLL for (uintptr_t line = fetching.line; row < rows; row += R, line += fetching.stride) {
      if (FETCHES_WHILE_MULTIPLYING) prefetch_for_later(line);
      quantized_tile(&held, input_at(x, row, layout), sums + row * TILE_WIDTH + first * LANES, R, V, layout);
    }
  }
}

INLINE void multiply_panels(const Strip *strip, Reader *readers, float *sums, const int P, const Layout layout) {
  _Alignas(64) uint8_t spare[TILE_PANELS][LINE + PANEL * BLOCK];
  const Prefetching prefetching = P == 1 && reads_one_stream(layout) ? LONE_STREAM_PREFETCH : TILE_PREFETCH;
  const size_t rows = strip->rows;
  const InputBlock *x = strip->x;
  Header headers[TILE_PANELS];
  Reader own[TILE_PANELS]; /* a copy stays in registers */
  UNROLL for (int p = 0; p < P; p++) own[p] = readers[p];
  for (size_t done = 0, count; done < strip->depth; done += count) {
    count = blocks_in_stretch(done, strip->depth, layout);
    UNROLL for (int p = 0; p < P; p++) own[p].at += read_header(own[p].at, strip->encoding, count, headers + p, layout, prefetching);
    NO_UNROLL for (size_t index = 0; index < count; index++, x = input_at(x, rows, layout)) {
      Block blocks[TILE_PANELS];
      UNROLL for (int p = 0; p < P; p++) {
        prefetch_block(own[p].at, layout, prefetching);
        blocks[p] = (Block){read_block(own + p, layout, spare[p] + LINE - SCALE_BYTES), headers + p, index, load_table(strip->encoding, layout)};
      }
      multiply_block(blocks, x, rows, sums, fetching_in(strip, done + index, sums, layout), P, dense_layout(layout));
    }
  }
  UNROLL for (int p = 0; p < P; p++) readers[p] = own[p];
}

INLINE void multiply_tiles(const Strip *strip, float *sums, const Layout layout) {
  size_t p = 0;
  for (; p + TILE_PANELS <= strip->panels; p += TILE_PANELS)
    multiply_panels(strip, strip->readers + p, sums + panel_sums(p, strip->rows), TILE_PANELS, layout);
  for (; TILE_PANELS > 1 && p < strip->panels; p++) multiply_panels(strip, strip->readers + p, sums + panel_sums(p, strip->rows), 1, layout);
}
