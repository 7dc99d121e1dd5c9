/* Attention over one span of positions, for a few queries that share a cached head, which is read once for them all.
 * A position that a query may not see adds an exact zero to its sums, so its result does not depend on the others. */
#pragma once

#include "generic/activation.h"
#include "generic/cache.h"
#include "generic/sums.h"

enum { MOST_QUERIES = 6, MOST_WIDE = 4 };
/* Each query has a row of words for its features and one for its weights. A line that holds its scale ends each. */
enum { FEATURE_SCALE = MAX_HEAD, FEATURE_STRIDE = FEATURE_SCALE + 16 };
enum { WEIGHT_SCALE = SPAN + MOST_WIDE * LANES, WEIGHT_STRIDE = WEIGHT_SCALE + 16 };

#define LOWEST_SCORE -3e38f /* finite, so that score - top is never infinity minus infinity */

typedef struct {
  size_t first, last;  /* positions */
  const float *biases; /* of its scores, by the key's position; or NULL */
} Sight;

typedef struct {
  CachedHead head;
  size_t head_size, start; /* the span's first position */
  size_t from, to;         /* the part of it that any of the queries sees */
  size_t last;             /* the last position that any sees, in any span */
  bool prefetching;        /* scoring then fetches the span's values, and gathering them the next span's keys */
  float soft_cap;
} Span;

#ifdef SPLITS_PAIRS /* which takes registers, as each query's factor does */
enum { MOST_WIDE_QUERIES = 5 };
#else
enum { MOST_WIDE_QUERIES = MANY_REGISTERS ? MOST_QUERIES : 3 };
#endif
INLINE int vectors_at_once(const int Q) { return Q <= MOST_WIDE_QUERIES ? MOST_WIDE : 2; }

/* Only the member that suits the cache is used. */
typedef struct {
  Floats floats;
  Ints ints;
} Sums;

INLINE Ints load_pairs(const uint8_t *words, const CacheType type) { return type == INT8_CACHE ? widen_pairs(words) : (Ints)load(words); }

/* Each lane takes its word times the factor. In a word of two int16, both products add up. */
INLINE void add_products(Sums *sums, const uint8_t *words, const float *factor, const CacheType type) {
  if (type == FLOAT_CACHE)
    sums->floats = multiply_add(load(words), splat(*factor), sums->floats);
  else
    sums->ints = multiply_add_pairs(load_pairs(words, type), four_codes((const int8_t *)factor), sums->ints);
}

INLINE Floats read_sums(Sums sums, const CacheType type) { return type == FLOAT_CACHE ? sums.floats : to_floats(sums.ints); }

/* sums[q][w] += the words at cached[w] + offset, times factors[q * stride]. The fewer of the two kinds stay loaded, or 16
 * registers would not suffice. */
INLINE void accumulate(Sums sums[][MOST_WIDE], const float *factors, const size_t stride, const uint8_t *const cached[],
                       size_t offset, const int Q, const int W, const CacheType type) {
#ifdef SPLITS_PAIRS
  if (type != FLOAT_CACHE && W % 2 == 0) {
    UNROLL for (int w = 0; w < W; w += 2) {
      const Ints first = load_pairs(cached[w] + offset, type), second = load_pairs(cached[w + 1] + offset, type);
      UNROLL for (int q = 0; q < Q; q++)
        multiply_add_pairs_twice(first, second, four_codes((const int8_t *)(factors + q * stride)), &sums[q][w].ints, &sums[q][w + 1].ints);
    }
    return;
  }
#endif
  UNROLL for (int outer = 0; outer < (Q < W ? W : Q); outer++)
    UNROLL for (int inner = 0; inner < (Q < W ? Q : W); inner++) {
      const int q = Q < W ? inner : outer, w = Q < W ? outer : inner;
      add_products(&sums[q][w], cached[w] + offset, factors + q * stride, type);
    }
}

/* Adds the products of Q queries and W vectors of keys to `weights`, for a cache of floats or int16. */
INLINE void multiply_words(const Span *span, const uint8_t *const keys[], const float *features, float *weights, const int Q,
                           const int W, const CacheType type) {
  const size_t words = divide_up(span->head_size, per_word(type)), run = type == FLOAT_CACHE ? MAX_HEAD : RUN / 2;
  const size_t values_at = span->head.values_at;
  const bool prefetching = span->prefetching;
  for (size_t i = 0; i < words;) {
    Sums scores[MOST_QUERIES][MOST_WIDE];
    UNROLL for (int q = 0; q < Q; q++)
      UNROLL for (int w = 0; w < W; w++) scores[q][w] = (Sums){0};
    NO_UNROLL for (const size_t end = smaller(i + run, words); i < end; i++) {
      if (prefetching)
        UNROLL for (int w = 0; w < W; w += PAGE / LANES) prefetch((uintptr_t)keys[w] + values_at + i * PAGE * WORD);
      accumulate(scores, features + i, FEATURE_STRIDE, keys, i * PAGE * WORD, Q, W, type);
    }
    UNROLL for (int q = 0; q < Q; q++)
      UNROLL for (int w = 0; w < W; w++) {
        float *at = weights + q * WEIGHT_STRIDE + w * LANES;
        save(at, load(at) + read_sums(scores[q][w], type));
      }
  }
}

/* The same for int8, where the queries are InputBlocks. */
INLINE void multiply_bytes(const Span *span, const uint8_t *const keys[], const float *features, float *weights, const int Q,
                           const int W) {
  const int fitting = MANY_REGISTERS ? (Q <= 4 ? 4 : 2) : (Q <= 3 ? 2 : 1), V = fitting < W ? fitting : W;
  const size_t blocks = divide_up(span->head_size, BLOCK), values_at = span->head.values_at;
  const bool prefetching = span->prefetching;
  NO_UNROLL for (int first = 0; first < W; first += V)
    NO_UNROLL for (size_t block = 0; block < blocks; block++) {
      const InputBlock *queries[MOST_QUERIES];
      Ints dots[MOST_QUERIES][MOST_WIDE];
      UNROLL for (int q = 0; q < Q; q++) {
        queries[q] = input_at(features + q * FEATURE_STRIDE, block, KEY_LAYOUT);
        UNROLL for (int v = 0; v < V; v++) dots[q][v] = dot_start(queries[q]->extras[0].correction, KEY_LAYOUT);
      }
      NO_UNROLL for (size_t i = 0; i < BLOCK; i += 8)
        UNROLL for (int v = 0; v < V; v++) {
          const uint8_t *lines = keys[first + v] + (block * BLOCK + i) * PAGE;
          if (prefetching && (first + v) * LANES % PAGE == 0) prefetch_range((uintptr_t)lines + values_at, 2 * LINE);
          const Words low = (Words)load(lines), high = (Words)load(lines + LINE);
          UNROLL for (int q = 0; q < Q; q++) dots[q][v] = dot_step(dots[q][v], low, high, queries[q]->codes + i, KEY_LAYOUT);
        }
      UNROLL for (int q = 0; q < Q; q++) {
        const Floats scale = splat(queries[q]->scale);
        UNROLL for (int v = 0; v < V; v++) {
          float *at = weights + q * WEIGHT_STRIDE + (first + v) * LANES;
          save(at, multiply_add(dots_as_floats(dots[q][v], KEY_LAYOUT), scale, load(at)));
        }
      }
    }
}

/* weights = query . key * scale, for W vectors of positions. Those past the span's end get numbers that mean nothing. */
INLINE void score(const Span *span, size_t position, const float *features, float *weights, const int Q, const int W,
                  const CacheType type) {
  const CachedHead *head = &span->head;
  const bool quantized = type != FLOAT_CACHE, prefetching = span->prefetching;
  const uint8_t *keys[MOST_WIDE];
  Floats key_scales[MOST_WIDE];
  weights += position - span->start;
  UNROLL for (int w = 0; w < W; w++) {
    const uint8_t *page = page_of(head, smaller(position + w * LANES, span->to - 1));
    keys[w] = page + (position + w * LANES) % PAGE * WORD;
    if (quantized && prefetching && w * LANES % PAGE == 0)
      prefetch_range((uintptr_t)page + head->scales_at, 2 * PAGE * WORD);
    UNROLL for (int q = 0; q < Q; q++) save(weights + q * WEIGHT_STRIDE + w * LANES, (Floats){0});
  }
  if (type == INT8_CACHE)
    multiply_bytes(span, keys, features, weights, Q, W);
  else
    multiply_words(span, keys, features, weights, Q, W, type);
  UNROLL for (int w = 0; w < W; w++) key_scales[w] = quantized ? load(keys[w] + head->scales_at) : splat(1);
  UNROLL for (int q = 0; q < Q; q++)
    UNROLL for (int w = 0; w < W; w++) {
      float *at = weights + q * WEIGHT_STRIDE + w * LANES;
      save(at, load(at) * key_scales[w] * features[q * FEATURE_STRIDE + FEATURE_SCALE]);
    }
}

INLINE Ints visible(Sight sight, size_t position) {
  const Ints positions = lane_numbers() + (int32_t)position;
  return (positions >= (int32_t)sight.first) & (positions <= (int32_t)sight.last);
}

static void cap_scores(const Span *span, float *weights, size_t queries) {
  for (size_t q = 0; q < queries; q++, weights += WEIGHT_STRIDE)
    for (size_t i = span->from / PAGE * PAGE - span->start; i < span->to - span->start; i += LANES)
      save(weights + i, soft_cap(load(weights + i), span->soft_cap));
}

static void bias_scores(const Span *span, const Sight *sights, float *weights, size_t queries) {
  for (size_t q = 0; q < queries; q++, weights += WEIGHT_STRIDE)
    for (size_t position = span->from / PAGE * PAGE; position < span->to; position += LANES) {
      float *at = weights + (position - span->start);
      save(at, load(at) + load_some(sights[q].biases + position, span->to - position));
    }
}

/* Turns scores into the weights of the values, e^(score - top), and notes each query's top and total. */
INLINE void weigh(const Span *span, const Sight *sights, float *weights, float *partials, const int Q) {
  const size_t from = span->from / PAGE * PAGE, to = span->to, start = span->start, stride = partial_floats(span->head_size);
  const Sight all = {sights[Q - 1].first, sights[0].last, NULL}; /* what every query sees */
  Floats tops[MOST_QUERIES], totals[MOST_QUERIES];
  UNROLL for (int q = 0; q < Q; q++) tops[q] = splat(LOWEST_SCORE), totals[q] = (Floats){0};
  for (size_t position = from; position < to; position += LANES) {
    float *scores = weights + (position - start);
    if (position < all.first || position + LANES - 1 > all.last)
      UNROLL for (int q = 0; q < Q; q++) {
        float *at = scores + q * WEIGHT_STRIDE;
        save(at, choose(visible(sights[q], position), load(at), splat(-INFINITY)));
      }
    UNROLL for (int q = 0; q < Q; q++) tops[q] = maximum(tops[q], load(scores + q * WEIGHT_STRIDE));
  }
  UNROLL for (int q = 0; q < Q; q++) tops[q] = splat(max_lane(tops[q]));
  for (size_t position = from; position < to; position += LANES) {
    float *scores = weights + (position - start);
    UNROLL for (int q = 0; q < Q; q++) {
      const Floats weight = exponential(load(scores + q * WEIGHT_STRIDE) - tops[q]);
      totals[q] += weight;
      save(scores + q * WEIGHT_STRIDE, weight);
    }
  }
  UNROLL for (int q = 0; q < Q; q++) {
    partials[q * stride + PARTIAL_TOP] = tops[q][0];
    partials[q * stride + PARTIAL_TOTAL] = sum_lanes(totals[q]);
  }
}

/* Multiplies each weight by its value's scale, and rounds them in place to int16 codes. Those add up to less than 2^15,
 * so their products with the values fit in 32 bits. */
INLINE void quantize_weights(const Span *span, float *weights, const int Q) {
  const CachedHead head = span->head;
  const size_t from = span->from / PAGE * PAGE, to = span->to, start = span->start;
  Floats totals[MOST_QUERIES], inverses[MOST_QUERIES];
  UNROLL for (int q = 0; q < Q; q++) totals[q] = splat(1e-30f);
  for (size_t position = from; position < to; position += LANES) {
    const Floats scales = load(page_of(&head, position) + head.scales_at + (PAGE + position % PAGE) * WORD);
    UNROLL for (int q = 0; q < Q; q++) {
      float *at = weights + q * WEIGHT_STRIDE + (position - start);
      const Floats scaled = keep(load(at) != 0.0f, load(at) * scales); /* an unseen position's scale may be anything */
      totals[q] += scaled;
      save(at, scaled);
    }
  }
  UNROLL for (int q = 0; q < Q; q++) {
    const float scale = weights[q * WEIGHT_STRIDE + WEIGHT_SCALE] = sum_lanes(totals[q]) * (1.0f / (INT16_MAX - SPAN / 2));
    inverses[q] = splat(1 / scale);
  }
  for (size_t i = from - start; i < to - start; i += LANES)
    UNROLL for (int q = 0; q < Q; q++) {
      float *row = weights + q * WEIGHT_STRIDE;
      save_shorts(row + i / 2, round_to_ints(load(row + i) * inverses[q]));
    }
}

/* sums = weights . values, for W vectors of features from `feature` on. */
INLINE void gather(const Span *span, size_t feature, const float *weights, float *partials, const int Q, const int W,
                   const CacheType type) {
  const CachedHead *head = &span->head;
  const size_t together = per_word(type), word = cached_word_bytes(type), row_bytes = head->padded * word,
               stride = partial_floats(head->padded);
  Sums sums[MOST_QUERIES][MOST_WIDE];
  UNROLL for (int q = 0; q < Q; q++)
    UNROLL for (int w = 0; w < W; w++) sums[q][w] = (Sums){0};
  for (size_t position = span->from / together * together; position < span->to;) {
    const uint8_t *values = page_of(head, position) + head->values_at + position % PAGE / together * row_bytes;
    const bool prefetching = span->prefetching && position / PAGE + SPAN / PAGE <= span->last / PAGE;
    const uintptr_t to_next_keys = prefetching ? page_offset(head, position + SPAN) - page_offset(head, position) - head->values_at : 0;
    const size_t end = smaller(span->to, (position / PAGE + 1) * PAGE);
    for (; position < end; position += together, values += row_bytes) {
      const uint8_t *parts[MOST_WIDE];
      if (prefetching) prefetch_range((uintptr_t)values + feature * word + to_next_keys, W * LANES * word);
      UNROLL for (int w = 0; w < W; w++) parts[w] = values + w * LANES * word;
      accumulate(sums, weights + (position - span->start) / together, WEIGHT_STRIDE, parts, feature * word, Q, W, type);
    }
  }
  UNROLL for (int q = 0; q < Q; q++) {
    const float scale = type == FLOAT_CACHE ? 1 : weights[q * WEIGHT_STRIDE + WEIGHT_SCALE];
    UNROLL for (int w = 0; w < W; w++)
      save(partials + q * stride + PARTIAL_SUMS + feature + w * LANES, read_sums(sums[q][w], type) * scale);
  }
}

INLINE void attend_queries(const Span *span, const Sight *sights, const float *features, float *partials, const int Q,
                           const CacheType type) {
  _Alignas(64) float weights[MOST_QUERIES * WEIGHT_STRIDE];
  const size_t W = vectors_at_once(Q);
  size_t position = span->from / PAGE * PAGE, feature = 0;
  for (; position + W / 2 * LANES < span->to; position += W * LANES)
    score(span, position, features, weights, Q, W, type);
  if (position < span->to) score(span, position, features, weights, Q, W / 2, type);
  if (sights->biases) bias_scores(span, sights, weights, Q);
  if (span->soft_cap) cap_scores(span, weights, Q);
  weigh(span, sights, weights, partials, Q);
  if (type != FLOAT_CACHE) quantize_weights(span, weights, Q);
  for (; feature + W * LANES <= span->head.padded; feature += W * LANES)
    gather(span, feature, weights, partials, Q, W, type);
  if (W / 2 * LANES > 16 && feature + W / 2 * LANES <= span->head.padded) {
    gather(span, feature, weights, partials, Q, W / 2, type);
    feature += W / 2 * LANES;
  }
  for (; feature < span->head.padded; feature += 16) gather(span, feature, weights, partials, Q, 16 / LANES, type);
}

INLINE void attend_some(const Span *span, const Sight *sights, const float *features, size_t count, float *partials,
                        const CacheType type) {
  switch (count) {
    case 1: attend_queries(span, sights, features, partials, 1, type); break;
    case 2: attend_queries(span, sights, features, partials, 2, type); break;
    case 3: attend_queries(span, sights, features, partials, 3, type); break;
    case 4: attend_queries(span, sights, features, partials, 4, type); break;
    case 5: attend_queries(span, sights, features, partials, 5, type); break;
    default: attend_queries(span, sights, features, partials, MOST_QUERIES, type); break;
  }
}

/* A partial result for each of up to MOST_QUERIES queries, in the order of their positions. Nothing is written if none of
 * them sees the span. */
static void attend_in_span(const Attention *job, CachedHead head, size_t number, const Sight *sights, const float *features,
                           size_t count, bool prefetching, float *partials) {
  const size_t start = number * SPAN, last = sights[count - 1].last;
  const size_t from = larger(start, sights[0].first), to = smaller(start + SPAN, last + 1);
  if (from >= to) return;
  const Span span = {around(job, head, start), job->head_size, start, from, to, last, prefetching, job->soft_cap};
  switch (job->cache_type) {
    case FLOAT_CACHE: attend_some(&span, sights, features, count, partials, FLOAT_CACHE); break;
    case INT16_CACHE: attend_some(&span, sights, features, count, partials, INT16_CACHE); break;
    case INT8_CACHE: attend_some(&span, sights, features, count, partials, INT8_CACHE); break;
  }
}
