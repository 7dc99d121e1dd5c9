/* One row times sparse panels. With nothing to reuse, codes go from the spread straight into the products. The sums are
 * those of a tile, in the same order. */
#pragma once

#include "generic/unpack.h"

INLINE const uint8_t *sparse_block(const uint8_t *block, const InputBlock *x, float *sums, const int bits) {
  Spreader spreader = start_spreading(block + SCALE_BYTES, bits);
  Ints dots[PANEL_VECTORS];
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) dots[v] = dot_start(x->correction, bits);
  const int steps = 8 / bits; /* in a pair of lines */
  UNROLL for (int pair = 0; pair < bits / 2; pair++) {
    Words lines[2 * PANEL_VECTORS];
    spread(&spreader, pair, (uint8_t *)lines, bits);
    UNROLL for (int step = 0; step < steps; step++)
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        const uint8_t *codes = (const uint8_t *)(lines + v);
        const Encoding layout = bits == 4 ? INT4 : INT8;
        const Words first = group_codes(codes, 2 * step, layout), second = group_codes(codes, 2 * step + 1, layout);
        dots[v] = dot_step(dots[v], first, second, x->codes + 8 * (steps * pair + step), bits);
      }
  }
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
    add_block(sums + v * LANES, dots[v], load_halves(block + v * LANES * 2), x, bits);
  return spreader.kept;
}

INLINE void sparse_blocks(Reader *readers, const InputBlock *x, size_t blocks, float *sums, const Encoding encoding) {
  for (const InputBlock *end = x + blocks; x < end; x++)
    _Pragma("GCC unroll 1") for (size_t p = 0; p < ROW_PANELS; p++) {
      Reader *reader = readers + p;
      prefetch_block(reader->at, encoding);
      reader->at = reader->at < reader->end ? sparse_block(reader->at, x, sums + p * PANEL, code_bits(encoding))
                                            : reader->end + 1;
    }
}

static void run_sparse_row(Reader *readers, const InputBlock *x, size_t blocks, float *sums, Encoding encoding) {
  if (encoding == SPARSE_INT8)
    sparse_blocks(readers, x, blocks, sums, SPARSE_INT8);
  else
    sparse_blocks(readers, x, blocks, sums, SPARSE_INT4);
}
