/* One row times quantized panels. With nothing to reuse, codes go from memory straight into the products. */
#pragma once

#include "generic/picked_rows.h"

INLINE void dense_step(const Block *blocks, const InputBlock *x, Floats *weighed, float *restrict sums, const int V,
                       const int step, const Layout layout) {
  Ints dots[ROW_PANELS * PANEL_VECTORS];
  UNROLL for (int v = 0; v < V; v++) dots[v] = dot_start(x->extras[step].correction, layout);
  UNROLL for (int group = first_group(step, layout); group < first_group(step + 1, layout); group += 2)
    UNROLL for (int v = 0; v < V; v++) {
      const Block *block = blocks + v / PANEL_VECTORS;
      const int output = v % PANEL_VECTORS * LANES;
      const Words first = group_values(block, output, group, layout), second = group_values(block, output, group + 1, layout);
      dots[v] = dot_step(dots[v], first, second, x->codes + 4 * group, layout);
    }
  const InputFactors input = input_factors(x, layout);
  UNROLL for (int v = 0; v < V; v++) {
    const Factors factors = block_factors(blocks + v / PANEL_VECTORS, v % PANEL_VECTORS * LANES, layout);
    weighed[v] = weigh_dots(weighed[v], dots[v], &factors, step, layout);
    if (step + 1 == steps_in_block(layout)) add_block(sums + v * LANES, weighed[v], &factors, input, layout);
  }
}

/* One block of P panels, whose products go side by side. */
INLINE void dense_blocks(const Block *blocks, const InputBlock *x, float *restrict sums, const int P, const Layout layout) {
  Floats weighed[ROW_PANELS * PANEL_VECTORS] = {0};
  /* Not a loop, which Clang 16 would not unroll. */
  dense_step(blocks, x, weighed, sums, P * PANEL_VECTORS, 0, layout);
  if (steps_in_block(layout) == 2) dense_step(blocks, x, weighed, sums, P * PANEL_VECTORS, 1, layout);
}

INLINE void dense_streams(const Strip *strip, float *restrict sums, const bool alone, const Layout layout) {
  const int P = alone ? 1 : ROW_PANELS;
  const Prefetching prefetching = alone ? LONE_STREAM_PREFETCH : follows_streams_alone() ? NO_PREFETCH : STREAM_PREFETCH;
  const InputBlock *x = strip->x;
  const uint8_t *panels[ROW_PANELS];
  Header headers[ROW_PANELS];
  UNROLL for (int p = 0; p < P; p++) panels[p] = strip->readers[p].at, strip->readers[p].at = strip->readers[p].end;

  for (size_t done = 0, count, at = 0; done < strip->depth; done += count) {
    count = blocks_in_stretch(done, strip->depth, layout);
    size_t header_size = 0;
    UNROLL for (int p = 0; p < P; p++) header_size = read_header(panels[p] + at, strip->encoding, count, headers + p, layout, prefetching);
    at += header_size;
    const Words table = load_table(strip->encoding, layout);
    NO_UNROLL for (size_t index = 0; index < count; index++, at += block_bytes(layout), x = input_at(x, 1, layout)) {
      if (prefetching != NO_PREFETCH)
        UNROLL for (int p = 0; p < P; p++) prefetch_block(panels[p] + at, layout, alone ? LONE_STREAM_PREFETCH : STREAM_PREFETCH);
      Block blocks[ROW_PANELS];
      UNROLL for (int p = 0; p < P; p++) blocks[p] = (Block){panels[p] + at, headers + p, index, table};
      if (TRAITS[layout].lines == PICKED_LINES)
        UNROLL for (int p = 0; p < P; p++) picked_block(blocks + p, x, 1, sums + p * PANEL);
      else
        dense_blocks(blocks, x, sums, P, layout);
    }
  }
}

/* Returns the block's end. */
INLINE const uint8_t *sparse_block(const uint8_t *bytes, const InputBlock *x, float *sums, const Layout layout) {
  const int bits = code_bits(layout), steps = 8 / bits; /* in a pair of lines */
  Spreader spreader = start_spreading(bytes + SCALE_BYTES, bits);
  Ints dots[PANEL_VECTORS];
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) dots[v] = dot_start(x->extras[0].correction, layout);
  UNROLL for (int pair = 0; pair < bits / 2; pair++) {
    Words lines[2 * PANEL_VECTORS];
    spread(&spreader, pair, (uint8_t *)lines, bits);
    UNROLL for (int step = 0; step < steps; step++)
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        const uint8_t *codes = (const uint8_t *)(lines + v);
        const Words first = group_codes(codes, 2 * step, layout), second = group_codes(codes, 2 * step + 1, layout);
        dots[v] = dot_step(dots[v], first, second, x->codes + 8 * (steps * pair + step), layout);
      }
  }
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
    const Factors factors = block_factors(&(Block){.bytes = bytes}, v * LANES, layout);
    add_block(sums + v * LANES, weigh_dots((Floats){0}, dots[v], &factors, 0, layout), &factors, input_factors(x, layout), layout);
  }
  return spreader.kept;
}

INLINE void add_sparse_block(Reader *reader, const InputBlock *x, float *sums, const Layout layout) {
  reader->at = reader->at < reader->end ? sparse_block(reader->at, x, sums, dense_layout(layout)) : reader->end + 1;
}

INLINE void sparse_streams(const Strip *strip, float *sums, const bool alone, const Layout layout) {
  const InputBlock *x = strip->x, *const end = input_at(x, strip->depth, layout);
  Reader *const readers = strip->readers;
  if (alone) {
    Reader own = *readers; /* a copy stays in registers */
    for (; x < end; x = input_at(x, 1, layout)) {
      prefetch_block(own.at, layout, LONE_STREAM_PREFETCH);
      add_sparse_block(&own, x, sums, layout);
    }
    *readers = own;
    return;
  }
  for (; x < end; x = input_at(x, 1, layout))
    NO_UNROLL for (size_t p = 0; p < ROW_PANELS; p++) {
      prefetch_block(readers[p].at, layout, STREAM_PREFETCH);
      add_sparse_block(readers + p, x, sums + p * PANEL, layout);
    }
}

/* ROW_PANELS panels, or one `alone`. */
INLINE void multiply_single_row(const Strip *strip, float *sums, const bool alone, const Layout layout) {
  if (is_sparse(layout))
    sparse_streams(strip, sums, alone, layout);
  else
    dense_streams(strip, sums, alone, layout);
}
