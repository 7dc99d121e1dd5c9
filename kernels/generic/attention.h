/* Attention for a tile of queries. Each span of the context gives a partial result, and a query's are merged in order.
 * Spans lie at fixed positions, so the bits are the same whether one thread takes them all or each has its own. */
#pragma once

#include "generic/latent.h"

enum { MOST_PARTIAL_FLOATS = PARTIAL_SUMS + MAX_HEAD };

typedef struct {
  CachedHead head;
  Sight sights[TILE_QUERIES];
  _Alignas(64) float features[TILE_QUERIES * FEATURE_STRIDE];
} Queries;

INLINE Sight sight_of(const Attention *job, size_t query) {
  const size_t row = row_of(job, query);
  return (Sight){first_visible(job, (size_t)job->positions[row]), last_visible(job, row), NULL};
}

INLINE size_t head_of(const Attention *job, size_t query, size_t kv_head) {
  return kv_head * group_size(job) + (query - row_of(job, query) * group_size(job));
}

INLINE float scale_at(const Attention *job, size_t position) {
  return job->growth ? job->scale * (1 + job->growth * logf(1 + (float)(position / job->growth_period))) : job->scale;
}

INLINE float *result_of(const Attention *job, size_t query, size_t kv_head) {
  return job->y + (row_of(job, query) * job->heads + head_of(job, query, kv_head)) * value_size(job);
}

/* A slot's first tile waits for memory. Its later tiles find the head in the processor's cache. */
INLINE bool comes_first(const Attention *job, QueryTile tile) {
  return !tile.first || job->slots[(tile.first - 1) / group_size(job)] != job->slots[tile.first / group_size(job)];
}

/* In place, to what the cache's keys are multiplied by. Returns what those products must be scaled by. */
INLINE float round_query(const Attention *job, float *features) {
  switch (job->cache_type) {
    case FLOAT_CACHE: return 1;
    case INT16_CACHE: return quantize_head(features, padded_head(job->head_size), true);
    case INT8_CACHE: break;
  }
  const size_t count = mix_key(features, job->head_size);
  for (size_t at = 0; at < count; at += PIECE) {
    _Alignas(64) float piece[PIECE];
    for (size_t i = 0; i < PIECE; i += LANES) save(piece + i, at + i < count ? load(features + at + i) : (Floats){0});
    quantize_blocks(piece, smaller(count - at, PIECE) / BLOCK, input_at(features, at / BLOCK, KEY_LAYOUT), 1, KEY_LAYOUT);
  }
  return 1 / (float)mixed_run(count);
}

/* Also starts to fetch the keys of the span that comes first. */
static void read_queries(const Attention *job, QueryTile tile, size_t span, Queries *queries) {
  const CachedHead head = queries->head = around(job, cached_head(job, row_of(job, tile.first), tile.kv_head), span * SPAN);
  for (size_t q = 0, query = tile.first; q < tile.count; q++, query++) {
    queries->sights[q] = sight_of(job, query);
    if (job->distance_biases)
      queries->sights[q].biases = job->distance_biases + head_of(job, query, tile.kv_head) * (2 * job->reach - 1) +
                                  (job->reach - 1 - (size_t)job->positions[row_of(job, query)]);
    prefetch_head(job, row_of(job, query), head_of(job, query, tile.kv_head));
  }
  const Sight sight = queries->sights[0];
  const size_t end = comes_first(job, tile) ? smaller((span + 1) * SPAN, sight.last + 1) : 0;
  for (size_t position = larger(span * SPAN, sight.first); position < end; position += PAGE)
    prefetch_range((uintptr_t)page_of(&head, position), head.values_at);
  for (size_t q = 0, query = tile.first; q < tile.count; q++, query++) {
    float *features = queries->features + q * FEATURE_STRIDE;
    position_head(job, &job->q_norm, row_of(job, query), head_of(job, query, tile.kv_head), features);
  }
  for (size_t q = 0; q < tile.count; q++) { /* apart, so that the queries' waits overlap */
    float *features = queries->features + q * FEATURE_STRIDE;
    features[FEATURE_SCALE] = scale_at(job, (size_t)job->positions[row_of(job, tile.first + q)]) * round_query(job, features);
  }
}

/* Adds a span's partial result to what a query has from the spans before, unless it sees none of this one. */
INLINE void merge(float *merged, const float *partial, size_t padded, Sight sight, size_t span) {
  if (span < sight.first / SPAN || span > sight.last / SPAN) return;
  if (span == sight.first / SPAN) {
    for (size_t i = 0; i < padded; i += LANES) save(merged + PARTIAL_SUMS + i, load(partial + PARTIAL_SUMS + i));
    merged[PARTIAL_TOP] = partial[PARTIAL_TOP];
    merged[PARTIAL_TOTAL] = partial[PARTIAL_TOTAL];
    return;
  }
  const Floats rise = splat(partial[PARTIAL_TOP] - merged[PARTIAL_TOP]), fade = exponential(-magnitude(rise));
  const Floats old = choose(rise > 0.0f, fade, splat(1)), new = choose(rise > 0.0f, splat(1), fade);
  for (size_t i = PARTIAL_SUMS; i < PARTIAL_SUMS + padded; i += LANES)
    save(merged + i, multiply_add(load(partial + i), new, load(merged + i) * old));
  merged[PARTIAL_TOTAL] = merged[PARTIAL_TOTAL] * old[0] + partial[PARTIAL_TOTAL] * new[0];
  merged[PARTIAL_TOP] = partial[PARTIAL_TOP] > merged[PARTIAL_TOP] ? partial[PARTIAL_TOP] : merged[PARTIAL_TOP];
}

INLINE void save_result(const Attention *job, float *merged, size_t query, size_t kv_head) {
  const size_t size = value_size(job);
  const float sink = job->sinks ? expf(job->sinks[head_of(job, query, kv_head)] - merged[PARTIAL_TOP]) : 0;
  float inverse = 1 / (merged[PARTIAL_TOTAL] + sink);
  if (job->cache_type == INT8_CACHE) {
    mix_features(merged + PARTIAL_SUMS, padded_head(size));
    inverse /= (float)mixed_run(padded_head(size));
  }
  if (job->latent && job->cache_type == INT16_CACHE) interleave_features(merged + PARTIAL_SUMS, size);
  if (job->gates) inverse *= job->gates[row_of(job, query) * job->heads + head_of(job, query, kv_head)];
  float *y = result_of(job, query, kv_head);
  for (size_t i = 0; i < size; i += LANES) save_some(y + i, load(merged + PARTIAL_SUMS + i) * inverse, size - i);
}

/* Spare queries fill the last group. They are zeros, and see what the last one sees. */
static void read_latent_queries(const Attention *job, QueryTile tile, size_t span, Queries *queries) {
  read_queries(job, tile, span, queries);
  for (size_t q = tile.count; q % LATENT_QUERIES; q++) {
    queries->sights[q] = queries->sights[q - 1];
    memset(queries->features + q * FEATURE_STRIDE, 0, FEATURE_STRIDE * sizeof(float));
  }
}

static __attribute__((noinline)) void attend_latent(const Attention *job, QueryTile tile) {
  Queries queries;
  _Alignas(64) float merged[TILE_QUERIES * MOST_PARTIAL_FLOATS], partials[TILE_QUERIES * MOST_PARTIAL_FLOATS];
  const size_t spans = spans_of(job, tile).count, stride = partial_floats(job->head_size);
  read_latent_queries(job, tile, 0, &queries);
  for (size_t span = 0; span < spans; span++) {
    attend_to_latents(job, queries.head, span, queries.sights, queries.features, tile.count, true, partials);
    for (size_t q = 0; q < tile.count; q++) merge(merged + q * stride, partials + q * stride, job->latent, queries.sights[q], span);
  }
  for (size_t q = 0; q < tile.count; q++) save_result(job, merged + q * stride, tile.first + q, tile.kv_head);
}

static __attribute__((noinline)) void attend_latent_span(const Attention *job, QueryTile tile, size_t span, float *partials) {
  Queries queries;
  _Alignas(64) float own[TILE_QUERIES * MOST_PARTIAL_FLOATS];
  read_latent_queries(job, tile, span, &queries);
  attend_to_latents(job, queries.head, span, queries.sights, queries.features, tile.count, true, own);
  memcpy(partials, own, tile.count * partial_floats(job->head_size) * sizeof(float));
}

static __attribute__((noinline)) void attend_plain(const Attention *job, QueryTile tile) {
  Queries queries;
  _Alignas(64) float merged[TILE_QUERIES * MOST_PARTIAL_FLOATS], partials[MOST_QUERIES * MOST_PARTIAL_FLOATS];
  const Spans spans = spans_of(job, tile);
  read_queries(job, tile, spans.first, &queries);
  for (size_t q = 0; q < tile.count; q++) {
    const float *result = result_of(job, tile.first + q, tile.kv_head);
    for (size_t i = 0; i < job->head_size; i += LINE / sizeof(float)) prefetch_to_write((uintptr_t)(result + i));
  }
  const bool prefetching = comes_first(job, tile);
  const size_t padded = queries.head.padded, stride = partial_floats(padded);
  for (size_t span = spans.first; span < spans.first + spans.count; span++)
    for (size_t first = 0; first < tile.count; first += MOST_QUERIES) {
      const size_t count = smaller(MOST_QUERIES, tile.count - first);
      attend_in_span(job, queries.head, span, queries.sights + first, queries.features + first * FEATURE_STRIDE, count,
                     prefetching && !first, partials);
      for (size_t q = 0; q < count; q++)
        merge(merged + (first + q) * stride, partials + q * stride, padded, queries.sights[first + q], span);
    }
  for (size_t q = 0; q < tile.count; q++) save_result(job, merged + q * stride, tile.first + q, tile.kv_head);
}

static __attribute__((noinline)) void attend_plain_span(const Attention *job, QueryTile tile, size_t span, float *partials) {
  Queries queries;
  read_queries(job, tile, span, &queries);
  for (size_t first = 0; first < tile.count; first += MOST_QUERIES)
    attend_in_span(job, queries.head, span, queries.sights + first, queries.features + first * FEATURE_STRIDE,
                   smaller(MOST_QUERIES, tile.count - first), !first, partials + first * partial_floats(job->head_size));
}

/* The four above are kept apart, or their stack frames would add up. */
static void attend(const Attention *job, QueryTile tile) { (job->latent ? attend_latent : attend_plain)(job, tile); }

static void attend_span(const Attention *job, QueryTile tile, size_t span, float *partials) {
  (job->latent ? attend_latent_span : attend_plain_span)(job, tile, span, partials);
}

static void merge_spans(const Attention *job, QueryTile tile, size_t q, const float *partials) {
  _Alignas(64) float merged[MOST_PARTIAL_FLOATS];
  const size_t padded = padded_head(value_size(job));
  const Spans spans = spans_of(job, tile);
  const Sight sight = sight_of(job, tile.first + q);
  for (size_t i = 0; i < spans.count; i++)
    merge(merged, partials + (i * tile.count + q) * partial_floats(job->head_size), padded, sight, spans.first + i);
  save_result(job, merged, tile.first + q, tile.kv_head);
}

static void warm_cache(const Attention *job, QueryTile tile, size_t span, size_t piece) {
  const Sight sight = sight_of(job, tile.first);
  const size_t position = larger(sight.first, span * SPAN) + piece * PAGE;
  const CachedHead head = around(job, cached_head(job, tile.first / group_size(job), tile.kv_head), position);
  if (position <= sight.last) prefetch_range((uintptr_t)page_of(&head, position), head.page_bytes);
}
