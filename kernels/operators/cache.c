#include "operators/cache.h"

enum { MOST_POSITION = 1 << 30 };

static void find_runs(Call *call, Place *place, size_t rows) {
  Run *runs = rows ? call_memory(call, rows * sizeof *runs) : NULL;
  place->runs = runs;
  for (size_t row = 0; row < rows && !call->fault; row++) {
    const int32_t slot = place->slots[row], position = place->positions[row];
    require(call, slot >= 0 && (size_t)slot < place->slot_count, "slot %d is outside the cache", slot);
    require(call, position >= 0 && position < MOST_POSITION, "position %d is outside the cache", position);
    if (!row || slot != place->slots[row - 1] || position != place->positions[row - 1] + 1) {
      for (size_t earlier = 0; earlier < place->run_count; earlier++)
        require(call, runs[earlier].slot != (size_t)slot, "the rows of slot %d must be adjacent and have consecutive positions", slot);
      runs[place->run_count++] = (Run){(size_t)slot, (size_t)position, row, 0};
    }
    runs[place->run_count - 1].rows++;
  }
}

Place bind_place(Call *call, size_t index, size_t fixed_bytes, size_t pool_slots, const Tensor *x, size_t rows) {
  const Tensor cache = rows_input(call, CACHE), places = shaped_input(call, PLACES);
  require(call, cache.rank == 2 && cache.width == CACHE_BLOCK_BYTES && (uintptr_t)cache.data % sizeof(float) == 0,
          "the cache must be [blocks, %d], and aligned", CACHE_BLOCK_BYTES);
  if (!require(call, places.width == 4 && index < places.rows, "input places has no place %zu", index)) return (Place){0};
  const int32_t *entry = (const int32_t *)places.data + 4 * index;
  const int64_t first = entry[0], capacity = entry[1], bytes = entry[2], slots = entry[3];
  const size_t blocks = divide_up(fixed_bytes + (size_t)(capacity * bytes), CACHE_BLOCK_BYTES);
  const bool starts_inside = first >= 0 && (size_t)first <= cache.rows && capacity > 0 && bytes > 0 && slots >= 0;
  if (!require(call, starts_inside && blocks <= (cache.rows - (size_t)first) / larger((size_t)slots, 1),
               "place %zu is outside the cache", index))
    return (Place){0};
  Place place = {(uint8_t *)cache.data + (size_t)first * CACHE_BLOCK_BYTES,
                 slots ? (size_t)slots : pool_slots,
                 slots ? blocks * CACHE_BLOCK_BYTES : 0,
                 (size_t)capacity,
                 (size_t)bytes,
                 sized_input(call, POSITIONS, x->rows),
                 sized_input(call, SLOTS, x->rows),
                 NULL,
                 0};
  const void *updated = output_like(call, 1, &cache, cache.width);
  require(call, updated == cache.data, "the cache's input and output must be bound to one buffer");
  find_runs(call, &place, rows);
  return place;
}
