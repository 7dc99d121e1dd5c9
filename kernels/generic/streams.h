/* Reading a panel from memory: where it lies, how it is prefetched, and spreading its blocks if it is sparse. Those then
 * hold the same codes as dense ones, so a sparse matrix gives exactly the result of its dense form. */
#pragma once

#include "generic/vector.h"
#include "processor.h"

/* Bytes by which prefetches lead the reads: for one row, which reads several streams, for a tile, with one or two, and where
 * the processor reads_one_stream. */
enum { STREAM_AHEAD = 1024, TILE_AHEAD = 4096, LONE_STREAM_AHEAD = 8192 };

/* A sound panel leaves `at` equal to `end`. A damaged one never does, and is not read past its matrix's slack. */
typedef struct {
  const uint8_t *at, *end;
} Reader;

INLINE Reader open_panel(const Matrix *matrix, size_t panel, size_t inputs) {
  if (!is_sparse(matrix->encoding->layout)) {
    const size_t bytes = panel_bytes(matrix->encoding, inputs);
    return (Reader){matrix->data + panel * bytes, matrix->data + (panel + 1) * bytes - row_scale_bytes(matrix->encoding)};
  }
  uint64_t offsets[2];
  memcpy(offsets, matrix->data + panel * sizeof *offsets, sizeof offsets);
  if (offsets[0] >= offsets[1] || offsets[1] > matrix->bytes - SPARSE_SLACK) return (Reader){matrix->data + 1, matrix->data};
  return (Reader){matrix->data + offsets[0], matrix->data + offsets[1]};
}

/* AMD's processors follow one row's dense streams faster by themselves: prefetching slows them by up to a fifth. */
INLINE bool follows_streams_alone(void) {
#if defined(__x86_64__)
  return has_trait(IS_AMD);
#else
  return false;
#endif
}

/* Zen 5 reads fastest from one stream that is prefetched far ahead and not kept in its caches: by a twentieth in int8, by a
 * tenth if sparse, and by a fifth with narrow codes, which its own prefetcher falls behind. Zen 4 does so for the last alone. */
INLINE bool reads_one_stream(Layout layout) {
  if (LANES < 16 || !follows_streams_alone() || !is_quantized(layout)) return false;
  return has_trait(IS_ZEN_5_OR_LATER) || (code_bits(layout) < 8 && !is_sparse(layout));
}

/* A sparse block has at most 3/4 of the dense size on average. Skipping any of its lines is worse than fetching none. */
INLINE size_t prefetched_bytes(const Layout layout) {
  return is_sparse(layout) ? block_bytes(layout) * 3 / 4 : block_bytes(layout);
}

typedef enum { NO_PREFETCH, STREAM_PREFETCH, TILE_PREFETCH, LONE_STREAM_PREFETCH } Prefetching;

INLINE void prefetch_line(uintptr_t at, const Prefetching how) {
  switch (how) {
    case NO_PREFETCH: break;
    case STREAM_PREFETCH: prefetch(at + STREAM_AHEAD); break;
    case TILE_PREFETCH: prefetch(at + TILE_AHEAD); break;
    case LONE_STREAM_PREFETCH: prefetch_to_read_once(at + LONE_STREAM_AHEAD); break;
  }
}

INLINE void prefetch_block(const uint8_t *at, const Layout layout, const Prefetching how) {
  UNROLL for (size_t line = 0; line < prefetched_bytes(layout); line += LINE) prefetch_line((uintptr_t)at + line, how);
}

/* The next block in its dense layout: where it lies, or else spread into `spare`. */
INLINE const uint8_t *read_block(Reader *reader, const Layout layout, uint8_t *spare) {
  const uint8_t *block = reader->at;
  if (!is_sparse(layout)) {
    reader->at += block_bytes(layout);
    return block;
  }
  if (block >= reader->end) {
    reader->at = reader->end + 1;
    return memset(spare, 0, block_bytes(layout));
  }
  const int bits = code_bits(layout);
  memcpy(spare, block, SCALE_BYTES);
  Spreader spreader = start_spreading(block + SCALE_BYTES, bits);
  UNROLL for (int pair = 0; pair < bits / 2; pair++) spread(&spreader, pair, spare + SCALE_BYTES + 2 * LINE * pair, bits);
  reader->at = spreader.kept;
  return spare;
}
