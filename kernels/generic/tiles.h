/* Several rows times quantized panels. The weights stream by just as they do for one row, so a few rows cost little more. */
#pragma once

#ifdef DIRECT_TILES
#include "generic/direct_tiles.h"
#else
#include "generic/held_tiles.h"
#endif

/* Adds the products of x[depth, rows] and a strip's panels to its sums. */
static void multiply_rows(Reader *readers, size_t panels, const InputBlock *x, size_t rows, size_t depth, float *sums,
                          Encoding encoding) {
  switch (encoding) {
    case FINE_INT8: multiply_encoded(readers, panels, x, rows, depth, sums, FINE_INT8); break;
    case INT4: multiply_encoded(readers, panels, x, rows, depth, sums, INT4); break;
    case INT5: multiply_encoded(readers, panels, x, rows, depth, sums, INT5); break;
    case INT6: multiply_encoded(readers, panels, x, rows, depth, sums, INT6); break;
    case SHIFTED_INT4: multiply_encoded(readers, panels, x, rows, depth, sums, SHIFTED_INT4); break;
    case SHIFTED_INT5: multiply_encoded(readers, panels, x, rows, depth, sums, SHIFTED_INT5); break;
    case COMPACT_INT4: multiply_encoded(readers, panels, x, rows, depth, sums, COMPACT_INT4); break;
    case COMPACT_INT5: multiply_encoded(readers, panels, x, rows, depth, sums, COMPACT_INT5); break;
    case COMPACT_INT6: multiply_encoded(readers, panels, x, rows, depth, sums, COMPACT_INT6); break;
    case SPARSE_INT4: multiply_encoded(readers, panels, x, rows, depth, sums, SPARSE_INT4); break;
    case SPARSE_INT8: multiply_encoded(readers, panels, x, rows, depth, sums, SPARSE_INT8); break;
    default: multiply_encoded(readers, panels, x, rows, depth, sums, INT8); break;
  }
}
