/* The cache, as the operators that keep something between steps see it.
 *
 * It is bytes: [slots, pages, CACHE_PAGE_BYTES]. Each such operator has a place, which is the same in every slot. The
 * graph holds no length, so an input `places` gives each one's first page, its positions, and the bytes of a position.
 * A place with fewer positions than the sequence is a ring: position p lies at p modulo their count. */
#pragma once

#include "operators/operator.h"

enum { CACHE_PAGE_BYTES = 4096 };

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
  size_t slot_count, slot_bytes, capacity, position_bytes;
  const int32_t *positions, *slots; /* of each row */
  const Run *runs;
  size_t run_count;
} Place;

/* Place number `index`, which begins with `fixed_bytes` before its positions, and the runs of the first `rows` rows of x. */
Place bind_place(Call *, size_t index, size_t fixed_bytes, const Tensor *x, size_t rows);

INLINE float *place_in(const Place *place, size_t slot) { return (float *)(place->data + slot * place->slot_bytes); }
