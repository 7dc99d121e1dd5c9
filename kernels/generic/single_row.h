/* One row times quantized panels. With nothing to reuse, codes go from memory straight into the products. */
#pragma once

#include "generic/blocks.h"

INLINE void dense_streams(Reader *readers, const InputBlock *x, size_t blocks, float *restrict sums, const bool alone,
                          const Encoding encoding) {
  const int P = alone ? 1 : ROW_PANELS, V = P * PANEL_VECTORS, bits = code_bits(encoding);
  const bool prefetching = !follows_streams_alone();
  const uint8_t *panels[ROW_PANELS];
  UNROLL for (int p = 0; p < P; p++) panels[p] = readers[p].at, readers[p].at = readers[p].end;

  for (size_t at = 0; at < blocks * block_bytes(encoding); at += block_bytes(encoding), x++) {
    if (alone)
      prefetch_lone_block(panels[0] + at, encoding);
    else if (prefetching)
      UNROLL for (int p = 0; p < P; p++) prefetch_block(panels[p] + at, encoding, STREAM_AHEAD);
    Ints dots[ROW_PANELS * PANEL_VECTORS];
    UNROLL for (int v = 0; v < V; v++) dots[v] = dot_start(x->correction, bits);
    UNROLL for (int group = 0; group < GROUPS; group += 2)
      UNROLL for (int v = 0; v < V; v++) {
        const uint8_t *codes = panels[v / PANEL_VECTORS] + at + codes_start(encoding) + v % PANEL_VECTORS * sizeof(Words);
        const Words first = group_codes(codes, group, encoding), second = group_codes(codes, group + 1, encoding);
        dots[v] = dot_step(dots[v], first, second, x->codes + 4 * group, encoding);
      }
    UNROLL for (int v = 0; v < V; v++) {
      const Factors factors = block_factors(panels[v / PANEL_VECTORS] + at, v % PANEL_VECTORS * LANES, encoding);
      add_block(sums + v * LANES, dots[v], factors, x->scale, x->correction, encoding);
    }
  }
}

INLINE void dense_row(Reader *readers, size_t panels, const InputBlock *x, size_t blocks, float *sums, const Encoding encoding) {
  if (LANES == 16 && panels == 1)
    dense_streams(readers, x, blocks, sums, true, encoding);
  else
    dense_streams(readers, x, blocks, sums, false, encoding);
}

/* Returns the block's end. */
INLINE const uint8_t *sparse_block(const uint8_t *block, const InputBlock *x, float *sums, const Encoding layout) {
  const int bits = code_bits(layout), steps = 8 / bits; /* in a pair of lines */
  Spreader spreader = start_spreading(block + SCALE_BYTES, bits);
  Ints dots[PANEL_VECTORS];
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) dots[v] = dot_start(x->correction, bits);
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
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
    add_block(sums + v * LANES, dots[v], block_factors(block, v * LANES, layout), x->scale, x->correction, layout);
  return spreader.kept;
}

INLINE void add_sparse_block(Reader *reader, const InputBlock *x, float *sums, const Encoding encoding) {
  reader->at = reader->at < reader->end ? sparse_block(reader->at, x, sums, dense_layout(encoding)) : reader->end + 1;
}

INLINE void sparse_row(Reader *readers, size_t panels, const InputBlock *x, size_t blocks, float *sums, const Encoding encoding) {
  const InputBlock *const end = x + blocks;
  if (LANES == 16 && panels == 1) {
    Reader own = *readers; /* a copy stays in registers */
    for (; x < end; x++) {
      prefetch_lone_block(own.at, encoding);
      add_sparse_block(&own, x, sums, encoding);
    }
    *readers = own;
    return;
  }
  for (; x < end; x++)
    NO_UNROLL for (size_t p = 0; p < ROW_PANELS; p++) {
      prefetch_block(readers[p].at, encoding, STREAM_AHEAD);
      add_sparse_block(readers + p, x, sums + p * PANEL, encoding);
    }
}

/* Adds the products of x[blocks] and some panels to sums[panels * PANEL]: ROW_PANELS of them, or one if it reads_one_stream. */
static void multiply_single_row(Reader *readers, size_t panels, const InputBlock *x, size_t blocks, float *sums,
                                Encoding encoding) {
  switch (encoding) {
    case FINE_INT8: dense_row(readers, panels, x, blocks, sums, FINE_INT8); break;
    case INT4: dense_row(readers, panels, x, blocks, sums, INT4); break;
    case INT5: dense_row(readers, panels, x, blocks, sums, INT5); break;
    case INT6: dense_row(readers, panels, x, blocks, sums, INT6); break;
    case SHIFTED_INT4: dense_row(readers, panels, x, blocks, sums, SHIFTED_INT4); break;
    case SHIFTED_INT5: dense_row(readers, panels, x, blocks, sums, SHIFTED_INT5); break;
    case COMPACT_INT4: dense_row(readers, panels, x, blocks, sums, COMPACT_INT4); break;
    case COMPACT_INT5: dense_row(readers, panels, x, blocks, sums, COMPACT_INT5); break;
    case COMPACT_INT6: dense_row(readers, panels, x, blocks, sums, COMPACT_INT6); break;
    case SPARSE_INT4: sparse_row(readers, panels, x, blocks, sums, SPARSE_INT4); break;
    case SPARSE_INT8: sparse_row(readers, panels, x, blocks, sums, SPARSE_INT8); break;
    default: dense_row(readers, panels, x, blocks, sums, INT8); break;
  }
}
