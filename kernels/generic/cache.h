/* Writing one token's key and value into the cache. kernels.h gives the layout. */
#pragma once

#include "generic/norm.h"

enum { WORD = 4 }; /* bytes that hold one float or two int16 */
enum { RUN = 16 }; /* features whose int16 products are summed as integers */

INLINE size_t per_word(const bool quantized) { return quantized ? 2 : 1; }

typedef struct {
  uint8_t *pages;
  const int32_t *table; /* the slot's row, or NULL */
  size_t padded, page_bytes, values_at, scales_at; /* the last two are offsets within a page */
  size_t origin;                                   /* the position at a ring's first page: see around() */
} CachedHead;

INLINE CachedHead cached_head(const Attention *job, size_t row, size_t kv_head) {
  const size_t padded = padded_head(job->head_size), bytes = position_bytes(job->head_size, job->quantized_cache);
  const size_t half = PAGE * padded * (job->quantized_cache ? 2 : 4);
  uint8_t *pages = job->cache + (size_t)job->slots[row] * job->slot_bytes + kv_head * job->capacity * bytes;
  const int32_t *table = job->page_table ? job->page_table + (size_t)job->slots[row] * job->table_width : NULL;
  return (CachedHead){pages, table, padded, PAGE * bytes, half, 2 * half, 0};
}

/* The head as it is for all positions in the span of this one. */
INLINE CachedHead around(const Attention *job, CachedHead head, size_t position) {
  head.origin = position < job->capacity ? 0 : position - position % job->capacity;
  return head;
}

INLINE size_t page_offset(const CachedHead *head, size_t position) {
  return (head->table ? (size_t)head->table[position / PAGE] : (position - head->origin) / PAGE) * head->page_bytes;
}

INLINE uint8_t *page_of(const CachedHead *head, size_t position) { return head->pages + page_offset(head, position); }

/* Head number `head` of a row's queries, keys and values. */
INLINE const float *projected_head(const Attention *job, size_t row, size_t head) {
  return job->qkv + (row * projected_heads(job) + head) * job->head_size;
}

INLINE void prefetch_head(const Attention *job, size_t row, size_t head) {
  prefetch_range((uintptr_t)projected_head(job, row, head), job->head_size * sizeof(float));
}

/* One head's part of a norm over all the query heads, or all the key heads. */
static void normalize_among_heads(const Attention *job, const Norm *norm, size_t row, size_t head, float *to) {
  const size_t size = job->head_size, first = head < job->heads ? 0 : job->heads;
  const float *x = projected_head(job, row, first);
  const Moments moments = measure(norm, x, (first ? job->kv_heads : job->heads) * size);
  for (size_t i = 0; i < size; i += LANES) save_some(to + i, normalized(norm, moments, x, (head - first) * size + i, size - i), size - i);
}

/* A query or key, normalized and rotated, and padded with zeros. */
static void position_head(const Attention *job, const Norm *norm, size_t row, size_t head, float *to) {
  const size_t size = job->head_size, pairs = job->pairs;
  for (size_t i = size / LANES * LANES; i < padded_head(size); i += LANES) save(to + i, (Floats){0});
  if (job->norms_all_heads)
    normalize_among_heads(job, norm, row, head, to);
  else
    normalize(norm, projected_head(job, row, head), to, size);
  for (size_t i = 0; i < pairs; i += LANES) {
    const float *turn = job->rotation + row * 2 * pairs + i;
    const Floats cosine = load_some(turn, pairs - i), sine = load_some(turn + pairs, pairs - i);
    const Floats x = load_some(to + i, pairs - i), y = load_some(to + pairs + i, pairs - i);
    save_some(to + i, x * cosine - y * sine, pairs - i);
    save_some(to + pairs + i, y * cosine + x * sine, pairs - i);
  }
}

/* Rounds a padded head to int16 codes in place, and returns their scale, which is NaN if the head is not finite.
 * In a query, the sizes of each RUN of codes add up to less than 2^16, so that their products with a key fit in 32 bits. */
INLINE float quantize_head(float *head, size_t padded, const bool is_query) {
  Floats top = splat(1e-30f), poison = {0};
  for (size_t start = 0; start < padded; start += RUN) {
    Floats sizes = {0};
    for (size_t i = start; i < smaller(start + RUN, padded); i += LANES) {
      top = maximum(top, magnitude(load(head + i)));
      sizes += magnitude(load(head + i));
    }
    poison += sizes * 0.0f;
    if (is_query) top = maximum(top, splat(sum_lanes(sizes) * ((float)INT16_MAX / (UINT16_MAX - RUN))));
  }
  const float scale = max_lane(top) * (1.0f / INT16_MAX) + sum_lanes(poison), inverse = 1 / scale;
  for (size_t i = 0; i < padded; i += LANES) save_shorts(head + i / 2, round_to_ints(load(head + i) * inverse));
  return scale;
}

static void store(const Attention *job, size_t row, size_t kv_head) {
  const size_t position = (size_t)job->positions[row], lane = position % PAGE, size = job->head_size;
  const CachedHead head = around(job, cached_head(job, row, kv_head), position);
  uint8_t *page = page_of(&head, position), *values = page + head.values_at;
  _Alignas(64) float key[MAX_HEAD], value[MAX_HEAD];
  const size_t key_head = job->heads + kv_head, value_head = key_head + job->kv_heads;
  if (row + 2 < job->rows) prefetch_head(job, row + 2, key_head), prefetch_head(job, row + 2, value_head);
  position_head(job, &job->k_norm, row, key_head, key);
  const float *projected = projected_head(job, row, value_head);
  for (size_t i = 0; i < head.padded; i += LANES)
    save(value + i, i < size ? load_some(projected + i, size - i) : (Floats){0});
  if (job->v_norm.weight) normalize(&job->v_norm, projected, value, size);

  size_t key_words = head.padded;
  if (job->quantized_cache) {
    const float scales[] = {quantize_head(key, head.padded, false), quantize_head(value, head.padded, false)};
    UNROLL for (size_t i = 0; i < 2; i++) memcpy(page + head.scales_at + (i * PAGE + lane) * WORD, scales + i, WORD);
    uint8_t *half_words = values + lane / 2 * head.padded * WORD + lane % 2 * 2; /* another thread may write the others */
    for (size_t i = 0; i < head.padded; i += 16)
      UNROLL for (size_t j = 0; j < 16; j++) memcpy(half_words + (i + j) * WORD, (const uint8_t *)value + (i + j) * 2, 2);
    key_words /= 2;
  } else {
    memcpy(values + lane * head.padded * WORD, value, head.padded * WORD);
  }
  for (size_t i = 0; i < key_words; i += 8)
    UNROLL for (size_t j = 0; j < 8; j++) memcpy(page + ((i + j) * PAGE + lane) * WORD, key + i + j, WORD);
}
