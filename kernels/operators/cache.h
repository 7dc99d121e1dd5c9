/* The cache, as the operators that keep something between steps see it.
 *
 * It is bytes: [blocks, CACHE_BLOCK_BYTES]. Each such operator has a place in it. The graph holds no length, so an input
 * `places` gives each one's first block, its positions, the bytes of a position, and for how many slots it is repeated.
 * A slot's own place is a ring: position p lies at p modulo their count. A place for 0 slots is a pool, which all share. */
#pragma once

#include "operators/operator.h"

enum { CACHE_BLOCK_BYTES = 4096 };

/* The ports that these operators begin with. */
enum { X, POSITIONS, SLOTS, CACHE, PLACES, OWN_PORTS };
#define CACHE_PORTS \
  {"x", FLOAT_TENSOR}, {"positions", INT32_TENSOR}, {"slots", INT32_TENSOR}, {"cache", UINT8_TENSOR}, {"places", INT32_TENSOR}

/* Rows of one slot, at consecutive positions. */
typedef struct {
  size_t slot, start, first_row, rows;
} Run;

typedef struct {
  uint8_t *data; /* in slot 0 */
  size_t slot_count, slot_bytes, capacity, position_bytes; /* a pool has no slot_bytes */
  const int32_t *positions, *slots; /* of each row */
  const Run *runs;
  size_t run_count;
} Place;

/* Place number `index`, which begins with `fixed_bytes` before its positions, and the runs of the first `rows` rows of x.
 * If it is a pool, it serves `pool_slots` slots. */
Place bind_place(Call *, size_t index, size_t fixed_bytes, size_t pool_slots, const Tensor *x, size_t rows);

INLINE float *place_in(const Place *place, size_t slot) { return (float *)(place->data + slot * place->slot_bytes); }
