/* Reading a panel's blocks into one of the two layouts that the tiles take. The codes stay the same numbers, so a
 * sparse matrix gives exactly the result of its dense form. */
#pragma once

#include "generic/tiles.h"

/* A sound panel leaves `at` equal to `end`. A damaged one never does, and is not read past its matrix's slack. */
typedef struct {
  const uint8_t *at, *end;
} Reader;

INLINE Reader open_panel(const Matrix *matrix, size_t panel, size_t inputs) {
  if (!is_sparse(matrix->encoding)) {
    const size_t bytes = panel_bytes(matrix->encoding, inputs);
    return (Reader){matrix->data + panel * bytes, matrix->data + (panel + 1) * bytes};
  }
  uint64_t offsets[2];
  memcpy(offsets, matrix->data + panel * sizeof *offsets, sizeof offsets);
  if (offsets[0] >= offsets[1] || offsets[1] > matrix->bytes - SPARSE_SLACK) return (Reader){matrix->data + 1, matrix->data};
  return (Reader){matrix->data + offsets[0], matrix->data + offsets[1]};
}

/* A sparse block has at most 3/4 of the dense size on average. Skipping any of its lines is worse than fetching none. */
INLINE void prefetch_block(const uint8_t *at, const Encoding encoding) {
  prefetch_stream(at, is_sparse(encoding) ? block_bytes(encoding) * 3 / 4 : block_bytes(encoding));
}

/* Codes of 4 to 6 bits, to a byte each. */
INLINE void widen_codes(const uint8_t *from, uint8_t *to, const Encoding layout) {
  UNROLL for (size_t lane = 0; lane < LINE; lane += sizeof(Words))
    UNROLL for (int group = 0; group < BLOCK / 4; group++)
      save(to + group * LINE + lane, (Floats)group_codes(from + lane, group, layout));
}

INLINE void unpack_blocks(Reader *reader, const Encoding encoding, const bool widen, size_t blocks, uint8_t *to) {
  const int bits = code_bits(encoding);
  const uint8_t *at = reader->at;
  for (size_t block = 0; block < blocks; block++, to += block_bytes(widen ? INT8 : encoding)) {
    if (is_sparse(encoding) && at >= reader->end) {
      memset(to, 0, block_bytes(widen ? INT8 : encoding));
      at = reader->end + 1;
      continue;
    }
    prefetch_block(at, encoding);
    memcpy(to, at, SCALE_BYTES);
    const uint8_t *codes = at + SCALE_BYTES;
    uint8_t nibbles[4 * LINE];
    if (is_sparse(encoding)) {
      Spreader spreader = start_spreading(codes, bits);
      UNROLL for (int pair = 0; pair < bits / 2; pair++)
        spread(&spreader, pair, (widen ? nibbles : to + SCALE_BYTES) + 2 * LINE * pair, bits);
      at = spreader.kept;
      codes = nibbles;
    } else {
      at += block_bytes(encoding);
    }
    if (widen) widen_codes(codes, to + SCALE_BYTES, is_sparse(encoding) ? INT4 : encoding);
  }
  reader->at = at;
}

/* To INT8's layout if `widen`, and otherwise to the encoding's own dense layout. */
static void unpack(Reader *reader, Encoding encoding, bool widen, size_t blocks, uint8_t *to) {
  if (encoding == SPARSE_INT8)
    unpack_blocks(reader, SPARSE_INT8, false, blocks, to);
  else if (encoding == SPARSE_INT4 && !widen)
    unpack_blocks(reader, SPARSE_INT4, false, blocks, to);
  else if (encoding == SPARSE_INT4)
    unpack_blocks(reader, SPARSE_INT4, true, blocks, to);
  else if (encoding == INT6)
    unpack_blocks(reader, INT6, true, blocks, to);
  else if (encoding == INT5)
    unpack_blocks(reader, INT5, true, blocks, to);
  else
    unpack_blocks(reader, INT4, true, blocks, to);
}
