/* Rows times a strip of quantized panels: which loop takes them, and a copy of it for each layout. With several rows the
 * weights stream by just as they do for one, so a few cost little more. */
#pragma once

#include "generic/picked_rows.h"
#include "generic/single_row.h"
#ifdef DIRECT_TILES
#include "generic/direct_tiles.h"
#else
#include "generic/held_tiles.h"
#endif
#ifdef PAIRED_TILES
#include "generic/paired_tiles.h"
#endif
#ifdef K_QUANT_ROWS
#include "generic/k_quant_row.h"
#endif

INLINE void multiply_in_layout(const Strip *strip, float *sums, const Layout layout) {
#ifdef PAIRED_TILES
  if (pairs_rows(strip->rows)) {
    multiply_paired(strip, sums, layout);
    return;
  }
#endif
#ifdef K_QUANT_ROWS
  if (is_k_quant_row(strip, layout)) {
    multiply_k_quant_row(strip, sums, layout);
    return;
  }
#endif
  if (strip->rows == 1 && strip->panels == ROW_PANELS)
    multiply_single_row(strip, sums, false, layout);
  else if (strip->rows == 1 && strip->panels == 1 && reads_one_stream(layout))
    multiply_single_row(strip, sums, true, layout);
  else if (TRAITS[layout].lines == PICKED_LINES && strip->rows <= MOST_PICKED_ROWS)
    multiply_picked(strip, sums);
  else
    multiply_tiles(strip, sums, layout);
}

/* A function each, since one that held them all would take the compiler far longer. */
#define DEFINE_MULTIPLY(layout, ...) \
  static __attribute__((noinline)) void multiply_##layout(const Strip *strip, float *sums) { multiply_in_layout(strip, sums, layout); }
QUANTIZED_LAYOUTS(DEFINE_MULTIPLY)

/* Adds the strip's products to its sums, which start at zero, and leaves its readers after the last block. */
INLINE void multiply_quantized(const Strip *strip, float *sums) {
#define CALL_MULTIPLY(layout, ...) \
  case layout: multiply_##layout(strip, sums); break;
  switch (strip->encoding->layout) {
    QUANTIZED_LAYOUTS(CALL_MULTIPLY)
    case FLOAT32:
    case FLOAT16: break;
  }
}
