/* Attention for queries that share a cached head, which is read once for all of them.
 *
 * The context is taken in spans at fixed positions, with a running softmax. A position that a query may not see adds
 * an exact zero to its sums, so its result does not depend on the other queries. */
#pragma once

#include "generic/cache.h"

enum { SPAN = 128, MOST_QUERIES = 6, MOST_WIDE = 4 };

typedef struct {
  size_t first, last; /* the positions that it sees */
  float top;          /* the largest score so far */
  Floats total;       /* of exp(score - top), by lane */
  _Alignas(64) float features[MAX_HEAD], sums[MAX_HEAD], weights[SPAN + MOST_WIDE * LANES];
} Query;

INLINE Floats load_cached(const uint8_t *base, size_t index, const bool quantized) {
  return quantized ? to_floats(load_shorts(base + index * 2)) : load(base + index * 4);
}

INLINE const uint8_t *page_of(const CachedHead *head, size_t position) {
  return head->pages + position / PAGE * head->page_bytes;
}

INLINE size_t first_visible(const Attention *job, size_t position) {
  return job->window && position >= job->window ? position - job->window + 1 : 0;
}

INLINE int vectors_at_once(const int Q) { return MANY_REGISTERS || Q <= 3 ? MOST_WIDE : 2; }

/* Few queries wait for memory. So scoring a span prefetches its values, and gathering them the next span's keys. */
INLINE bool prefetches(const int Q) { return Q < MOST_QUERIES; }

/* sums[q][w] += cached[w] * query q's own `factor`, which is given in the first query. The fewer of the two kinds stay
 * loaded, or 16 registers would not suffice. */
INLINE void accumulate(Floats sums[][MOST_WIDE], const float *factor, const uint8_t *const cached[], size_t index,
                       const int Q, const int W, const bool quantized) {
  UNROLL for (int outer = 0; outer < (Q < W ? W : Q); outer++)
    UNROLL for (int inner = 0; inner < (Q < W ? Q : W); inner++) {
      const int q = Q < W ? inner : outer, w = Q < W ? outer : inner;
      const float own = *(const float *)((const uint8_t *)factor + q * sizeof(Query));
      sums[q][w] = multiply_add(load_cached(cached[w], index, quantized), splat(own), sums[q][w]);
    }
}

/* weights[position - span] = query . key, for the positions from `from` (a page's start) up to `to`. */
INLINE void score(const CachedHead *head, Query *queries, size_t size, size_t span, size_t from, size_t to,
                  const int Q, const bool quantized) {
  const int W = vectors_at_once(Q);
  for (size_t position = from; position < to; position += W * LANES) {
    const uint8_t *keys[MOST_WIDE];
    Floats scores[MOST_QUERIES][MOST_WIDE];
    UNROLL for (int w = 0; w < W; w++) {
      keys[w] = page_of(head, smaller(position + w * LANES, to - 1)) + (position + w * LANES) % PAGE * (quantized ? 2 : 4);
      UNROLL for (int q = 0; q < Q; q++) scores[q][w] = (Floats){0};
      if (quantized && prefetches(Q) && w * LANES % PAGE == 0) prefetch_range((uintptr_t)keys[w] + head->scales_at, 8 * PAGE);
    }
    for (size_t i = 0; i < size; i++) {
      UNROLL for (int w = 0; w < W; w += PAGE / LANES)
        if (prefetches(Q)) prefetch((uintptr_t)keys[w] + head->values_at + i * PAGE * (quantized ? 2 : 4));
      accumulate(scores, queries->features + i, keys, i * PAGE, Q, W, quantized);
    }
    UNROLL for (int q = 0; q < Q; q++)
      UNROLL for (int w = 0; w < W; w++) save(queries[q].weights + position - span + w * LANES, scores[q][w]);
  }
}

INLINE Ints visible(const Query *query, size_t position) {
  const Ints positions = lane_numbers() + (int32_t)position;
  return (positions >= (int32_t)query->first) & (positions <= (int32_t)query->last);
}

/* Turns a query's scores into the weights of the values, and rescales its sums if it has met a larger score. */
static void soften(const Attention *job, const CachedHead *head, Query *query, size_t span, size_t from, size_t to) {
  const bool quantized = job->quantized_cache;
  Floats tops = splat(query->top);
  for (size_t position = from; position < to; position += LANES) {
    Floats scores = load(query->weights + position - span) * job->scale;
    if (quantized) scores *= load(page_of(head, position) + head->scales_at + position % PAGE * 4);
    scores = choose(visible(query, position), scores, splat(-INFINITY));
    save(query->weights + position - span, scores);
    tops = maximum(tops, scores);
  }
  const float top = max_lane(tops);
  if (top != query->top) {
    const Floats fade = exponential(splat(query->top - top));
    for (size_t i = 0; i < head->padded; i += LANES) save(query->sums + i, load(query->sums + i) * fade);
    query->total *= fade;
    query->top = top;
  }
  Floats total = query->total;
  for (size_t position = from; position < to; position += LANES) {
    Floats weights = exponential(load(query->weights + position - span) - top);
    total += weights;
    if (quantized) { /* an unseen position's scale may be anything */
      const Floats scales = load(page_of(head, position) + head->scales_at + (PAGE + position % PAGE) * 4);
      weights = keep(visible(query, position), weights * scales);
    }
    save(query->weights + position - span, weights);
  }
  query->total = total;
}

/* sums += weights . values, for W vectors of features from `feature` on. */
INLINE void gather(const CachedHead *head, Query *queries, size_t feature, size_t span, size_t from, size_t to,
                   const int Q, const int W, const bool quantized) {
  const size_t item = quantized ? 2 : 4, row_bytes = head->padded * item;
  Floats sums[MOST_QUERIES][MOST_WIDE];
  UNROLL for (int q = 0; q < Q; q++)
    UNROLL for (int w = 0; w < W; w++) sums[q][w] = load(queries[q].sums + feature + w * LANES);
  for (size_t position = from; position < to;) {
    const uint8_t *values = page_of(head, position) + head->values_at + position % PAGE * row_bytes;
    const bool goes_on = position / PAGE * PAGE + SPAN <= queries->last;
    const size_t to_keys = goes_on ? SPAN / PAGE * head->page_bytes - head->values_at : 0;
    for (const size_t end = smaller(to, (position / PAGE + 1) * PAGE); position < end; position++, values += row_bytes) {
      const uint8_t *parts[MOST_WIDE];
      if (prefetches(Q)) prefetch_range((uintptr_t)values + feature * item + to_keys, W * LANES * item);
      UNROLL for (int w = 0; w < W; w++) parts[w] = values + w * LANES * item;
      accumulate(sums, queries->weights + position - span, parts, feature, Q, W, quantized);
    }
  }
  UNROLL for (int q = 0; q < Q; q++)
    UNROLL for (int w = 0; w < W; w++) save(queries[q].sums + feature + w * LANES, sums[q][w]);
}

INLINE void attend_span(const Attention *job, const CachedHead *head, Query *queries, size_t span, const int Q,
                        const bool quantized) {
  const size_t from = larger(span, queries[0].first), to = smaller(span + SPAN, queries[Q - 1].last + 1);
  if (from >= to) return;
  const size_t page_start = from / PAGE * PAGE, W = vectors_at_once(Q);
  score(head, queries, job->head_size, span, page_start, to, Q, quantized);
  for (int q = 0; q < Q; q++) soften(job, head, queries + q, span, page_start, to);
  size_t feature = 0;
  for (; feature + W * LANES <= head->padded; feature += W * LANES)
    gather(head, queries, feature, span, from, to, Q, W, quantized);
  for (; feature < head->padded; feature += 16)
    gather(head, queries, feature, span, from, to, Q, 16 / LANES, quantized);
}

INLINE void attend_some(const Attention *job, const CachedHead *head, Query *queries, size_t span, size_t count,
                        const bool quantized) {
  switch (count) {
    case 1: attend_span(job, head, queries, span, 1, quantized); break;
    case 2: attend_span(job, head, queries, span, 2, quantized); break;
    case 3: attend_span(job, head, queries, span, 3, quantized); break;
    case 4: attend_span(job, head, queries, span, 4, quantized); break;
    case 5: attend_span(job, head, queries, span, 5, quantized); break;
    default: attend_span(job, head, queries, span, MOST_QUERIES, quantized); break;
  }
}

static void warm_cache(const Attention *job, size_t row, size_t kv_head, size_t piece) {
  const CachedHead head = cached_head(job, row, kv_head);
  const size_t last = (size_t)job->positions[row], position = first_visible(job, last) + piece * PAGE;
  if (position <= last) prefetch_range((uintptr_t)page_of(&head, position), head.page_bytes);
}

static void attend(const Attention *job, size_t first_query, size_t count, size_t kv_head) {
  const size_t group = job->heads / job->kv_heads, size = job->head_size;
  const CachedHead head = cached_head(job, first_query / group, kv_head);
  Query queries[TILE_QUERIES];
  const size_t last = (size_t)job->positions[first_query / group], first = first_visible(job, last);
  for (size_t position = first; position <= smaller(last, first | (SPAN - 1)) && prefetches((int)count); position += PAGE)
    prefetch_range((uintptr_t)page_of(&head, position), head.values_at);
  for (size_t q = 0; q < count; q++) {
    const size_t row = (first_query + q) / group, position = (size_t)job->positions[row];
    Query *query = queries + q;
    query->first = first_visible(job, position);
    query->last = position;
    query->top = -3e38f; /* finite, so that score - top is never infinity minus infinity */
    query->total = (Floats){0};
    memset(query->sums, 0, head.padded * sizeof(float));
    position_head(job, &job->q_norm, row, kv_head * group + (first_query + q) % group, query->features);
  }
  for (size_t span = queries[0].first / SPAN * SPAN; span <= queries[count - 1].last; span += SPAN)
    for (size_t q = 0; q < count; q += MOST_QUERIES) {
      if (job->quantized_cache)
        attend_some(job, &head, queries + q, span, count - q, true);
      else
        attend_some(job, &head, queries + q, span, count - q, false);
    }
  for (size_t q = 0; q < count; q++) {
    const size_t row = (first_query + q) / group, number = kv_head * group + (first_query + q) % group;
    const float inverse = 1 / sum_lanes(queries[q].total);
    for (size_t i = 0; i < size; i += LANES)
      save_some(job->y + (row * job->heads + number) * size + i, load(queries[q].sums + i) * inverse, size - i);
  }
}
