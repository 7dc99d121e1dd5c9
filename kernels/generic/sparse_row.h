/* One row times sparse panels. With nothing to reuse, codes go from the spread straight into the products. The sums are
 * those of a tile, in the same order. */
#pragma once

#include "generic/unpack.h"

INLINE const uint8_t *sparse_block(const uint8_t *block, const InputBlock *x, float *sums, const int bits) {
  const int lines = bits / 4; /* for 8 inputs */
  const uint8_t *masks = block + SCALE_BYTES, *kept = masks + 8 * bits;
  Ints dots[PANEL_VECTORS];
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) dots[v] = dot_start(x->correction, bits);
  UNROLL for (int step = 0; step < BLOCK / 8; step++) {
    Words codes[2 * PANEL_VECTORS];
    kept = spread(masks + 8 * lines * step, kept, (uint8_t *)codes, lines, bits == 4 ? 0x88 : 0x80);
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
      const Words first = bits == 4 ? codes[v] & 0x0F0F0F0F : codes[v];
      const Words second = bits == 4 ? codes[v] >> 4 & 0x0F0F0F0F : codes[PANEL_VECTORS + v];
      dots[v] = dot_step(dots[v], first, second, x->codes + 8 * step, bits);
    }
  }
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
    add_block(sums + v * LANES, dots[v], load_halves(block + v * LANES * 2), x, bits);
  return kept;
}

INLINE void sparse_blocks(Reader *readers, const InputBlock *x, size_t blocks, float *sums, const Encoding encoding) {
  for (const InputBlock *end = x + blocks; x < end; x++)
    _Pragma("GCC unroll 1") for (size_t p = 0; p < ROW_PANELS; p++) {
      Reader *reader = readers + p;
      prefetch_stream(reader->at, block_bytes(encoding) * 2 / 3);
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
