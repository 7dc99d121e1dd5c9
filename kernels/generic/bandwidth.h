/* Reading memory and nothing else: the limit against which decoding is judged. */
#pragma once

#include "generic/streams.h"

/* Reads `streams` equal parts of the data side by side. */
static uint32_t read_memory(const uint8_t *data, size_t bytes, size_t streams, bool prefetching) {
  const size_t step = 4 * LINE, part = bytes / streams / step * step;
  Words seen = {0};
  for (size_t at = 0; at < part; at += step)
    for (size_t stream = 0; stream < streams; stream++) {
      const uint8_t *from = data + stream * part + at;
      if (prefetching) prefetch_range((uintptr_t)from + TILE_AHEAD, step);
      UNROLL for (size_t i = 0; i < step; i += sizeof seen) seen ^= (Words)load(from + i);
    }
  for (int i = 1; i < LANES; i++) seen[0] ^= seen[i];
  return seen[0];
}
