/* Writing one token's key and value into the cache. kernels.h gives the layout. */
#pragma once

#include "generic/norm.h"

enum { WORD = 4 }; /* bytes that hold one float or two int16 */
enum { RUN = 16 }; /* features whose int16 products are summed as integers */

/* An int8 page's keys are lines of this layout, with a position for each row, so a query is rounded as its inputs are. */
#define KEY_LAYOUT FINE_INT8

/* The numbers whose products with a word of factors add up, and their bytes in the cache. */
INLINE size_t per_word(const CacheType type) { return type == FLOAT_CACHE ? 1 : 2; }
INLINE size_t cached_word_bytes(const CacheType type) { return per_word(type) * feature_bytes(type); }

typedef struct {
  uint8_t *pages;
  const int32_t *table; /* the slot's row, or NULL */
  size_t padded, page_bytes, values_at, scales_at; /* the last two are offsets within a page */
  size_t origin;                                   /* the position at a ring's first page: see around() */
} CachedHead;

INLINE CachedHead cached_head(const Attention *job, size_t row, size_t kv_head) {
  const size_t padded = padded_head(job->head_size), bytes = cached_bytes(job, job->cache_type);
  const size_t each = PAGE * feature_bytes(job->cache_type), keys = key_features(job->head_size, job->cache_type) * each;
  uint8_t *pages = job->cache + (size_t)job->slots[row] * job->slot_bytes + kv_head * job->capacity * bytes;
  const int32_t *table = job->page_table ? job->page_table + (size_t)job->slots[row] * job->table_width : NULL;
  return (CachedHead){pages, table, padded, PAGE * bytes, keys, keys + (job->latent ? 0 : padded * each), 0};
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
  if (!job->latent) prefetch_range((uintptr_t)projected_head(job, row, head), job->head_size * sizeof(float));
}

/* One head's part of a norm over all the query heads, or all the key heads. */
static void normalize_among_heads(const Attention *job, const Norm *norm, size_t row, size_t head, float *to) {
  const size_t size = job->head_size, first = head < job->heads ? 0 : job->heads;
  const float *x = projected_head(job, row, first);
  const Moments moments = measure(norm, x, (first ? job->kv_heads : job->heads) * size);
  for (size_t i = 0; i < size; i += LANES) save_some(to + i, normalized(norm, moments, x, (head - first) * size + i, size - i), size - i);
}

/* Of latent attention: a query, or after those the cached row. */
static void join_latent(const Attention *job, const Norm *norm, size_t row, size_t head, float *to) {
  const size_t turning = 2 * job->pairs, query = row * job->heads + head;
  const float *cached = job->latents + row * job->head_size;
  memcpy(to, head < job->heads ? job->turning + query * turning : cached, turning * sizeof(float));
  normalize(norm, head < job->heads ? job->qkv + query * job->latent : cached + turning, to + turning, job->latent);
}

/* A query or key, normalized and rotated, and padded with zeros. */
static void position_head(const Attention *job, const Norm *norm, size_t row, size_t head, float *to) {
  const size_t size = job->head_size, pairs = job->pairs;
  for (size_t i = size / LANES * LANES; i < padded_head(size); i += LANES) save(to + i, (Floats){0});
  if (job->latent)
    join_latent(job, norm, row, head, to);
  else if (job->norms_all_heads)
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

/* The Hadamard transform mixes runs of so many features: the largest power of two that divides their count. */
INLINE size_t mixed_run(size_t features) { return features & -features; }

/* Done twice, it multiplies the head by mixed_run. So it multiplies the product of two heads by that too. */
static void mix_features(float *head, size_t features) {
  for (size_t i = 0; i < features; i += LANES) {
    Floats v = load(head + i);
    UNROLL for (int distance = 1; distance < LANES; distance *= 2)
      v = multiply_add(v, choose((lane_numbers() & distance) == 0, splat(1), splat(-1)), swap_lanes(v, distance));
    save(head + i, v);
  }
  for (size_t distance = LANES; distance < mixed_run(features); distance *= 2)
    for (size_t i = 0; i < features; i += LANES) {
      if (i & distance) continue;
      const Floats low = load(head + i), high = load(head + i + distance);
      save(head + i, low + high);
      save(head + i + distance, low - high);
    }
}

/* A padded query or key, as an int8 cache multiplies it. Returns its count of features. */
INLINE size_t mix_key(float *head, size_t head_size) {
  const size_t features = key_features(head_size, INT8_CACHE);
  for (size_t i = padded_head(head_size); i < features; i += LANES) save(head + i, (Floats){0});
  mix_features(head, features);
  return features;
}

/* Rounds a head to bytes, which are its codes plus `offset`. Returns their scale, which is NaN if the head is not finite. */
static float quantize_to_bytes(const float *head, size_t features, int offset, uint8_t *restrict bytes) {
  Floats top = splat(1e-30f), poison = {0};
  for (size_t i = 0; i < features; i += LANES) top = maximum(top, magnitude(load(head + i))), poison += load(head + i) * 0.0f;
  const float scale = max_lane(top) * (1.0f / INT8_MAX) + sum_lanes(poison), inverse = 1 / scale;
  int32_t codes[MAX_HEAD];
  for (size_t i = 0; i < features; i += LANES) save(codes + i, (Floats)((Words)round_to_ints(load(head + i) * inverse) + (uint32_t)offset));
  for (size_t i = 0; i < features; i++) bytes[i] = (uint8_t)codes[i];
  return scale;
}

/* One position's part of a page: its key's words, and any value's numbers. Another thread may write the bytes between. */
INLINE void place_in_page(const CachedHead *head, size_t position, const void *key, size_t key_words, const void *value,
                          const CacheType type) {
  const size_t lane = position % PAGE, size = feature_bytes(type), word = cached_word_bytes(type), together = per_word(type);
  uint8_t *page = page_of(head, position), *values = page + head->values_at + lane / together * head->padded * word + lane % together * size;
  for (size_t i = 0; i < key_words; i += 8)
    UNROLL for (size_t j = 0; j < 8; j++) memcpy(page + ((i + j) * PAGE + lane) * WORD, (const uint8_t *)key + (i + j) * WORD, WORD);
  for (size_t i = 0; value && i < head->padded; i += 16)
    UNROLL for (size_t j = 0; j < 16; j++) memcpy(values + (i + j) * word, (const uint8_t *)value + (i + j) * size, size);
}

INLINE void place_scales(const CachedHead *head, size_t position, float key_scale, float value_scale) {
  uint8_t *scales = page_of(head, position) + head->scales_at + position % PAGE * WORD;
  memcpy(scales, &key_scale, WORD);
  memcpy(scales + PAGE * WORD, &value_scale, WORD);
}

static void store_latent(const CachedHead *head, size_t position, float *key, CacheType type) {
  if (type != FLOAT_CACHE) {
    const float scale = quantize_head(key, head->padded, false);
    place_scales(head, position, scale, scale);
  }
  place_in_page(head, position, key, head->padded / per_word(type), NULL, type);
}

static void store(const Attention *job, size_t row, size_t kv_head) {
  const size_t position = (size_t)job->positions[row], size = job->head_size;
  const CachedHead head = around(job, cached_head(job, row, kv_head), position);
  _Alignas(64) float key[MAX_HEAD], value[MAX_HEAD];
  const size_t key_head = job->heads + kv_head, value_head = key_head + job->kv_heads;
  if (row + 2 < job->rows) prefetch_head(job, row + 2, key_head), prefetch_head(job, row + 2, value_head);
  position_head(job, &job->k_norm, row, key_head, key);
  if (job->latent) {
    store_latent(&head, position, key, job->cache_type);
    return;
  }
  const float *projected = projected_head(job, row, value_head);
  for (size_t i = 0; i < head.padded; i += LANES)
    save(value + i, i < size ? load_some(projected + i, size - i) : (Floats){0});
  if (job->v_norm.weight) normalize(&job->v_norm, projected, value, size);

  switch (job->cache_type) {
    case FLOAT_CACHE: place_in_page(&head, position, key, head.padded, value, FLOAT_CACHE); break;
    case INT16_CACHE:
      place_scales(&head, position, quantize_head(key, head.padded, false), quantize_head(value, head.padded, false));
      place_in_page(&head, position, key, head.padded / 2, value, INT16_CACHE);
      break;
    case INT8_CACHE: {
      uint8_t key_bytes[MAX_HEAD], value_bytes[MAX_HEAD];
      const size_t features = mix_key(key, size);
      mix_features(value, head.padded);
      const float key_scale = quantize_to_bytes(key, features, value_offset(KEY_LAYOUT), key_bytes);
      place_scales(&head, position, key_scale, quantize_to_bytes(value, head.padded, 0, value_bytes));
      place_in_page(&head, position, key_bytes, features / WORD, value_bytes, INT8_CACHE);
    }
  }
}
