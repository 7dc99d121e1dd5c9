/* Latent attention over one span. All heads share one cached row, whose rotated features come first. The whole row is their
 * key, and the rest of it their value. Only the keys' layout is kept, so the values are transposed from it, a slab of features
 * at a time, once for a whole tile of queries. */
#pragma once

#include "generic/span.h"

enum { LATENT_QUERIES = 4, LATENT_GROUPS = TILE_QUERIES / LATENT_QUERIES };

INLINE void transpose_words(Floats rows[LANES]) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2)
    UNROLL for (int i = 0; i < LANES; i++) {
      if (i & distance) continue;
      const Ints upper = (lane_numbers() & distance) != 0;
      const Floats low = rows[i], high = rows[i + distance];
      rows[i] = choose(upper, swap_lanes(high, distance), low);
      rows[i + distance] = choose(upper, high, swap_lanes(low, distance));
    }
}

/* A page's W vectors of features, from its keys' word `word` on, as values: [PAGE / per_word, W] vectors.
 * In int16, each 2 LANES features come out as the even ones and then the odd ones. */
INLINE void transpose_page(const uint8_t *page, size_t word, Floats *values, const int W, const CacheType type) {
  const int together = (int)per_word(type);
  NO_UNROLL for (int w = 0; w < W; w += together, word += LANES)
    NO_UNROLL for (int first = 0; first < PAGE; first += LANES) {
      Floats rows[LANES];
      UNROLL for (int i = 0; i < LANES; i++) rows[i] = load(page + ((word + i) * PAGE + first) * WORD);
      transpose_words(rows);
      UNROLL for (int i = 0; i < LANES; i += together) {
        Floats *to = values + (first + i) / together * W + w;
        const Words early = (Words)rows[i], late = (Words)rows[i + together - 1];
        to[0] = type == FLOAT_CACHE ? rows[i] : (Floats)((early & 0xFFFF) | late << 16);
        if (type != FLOAT_CACHE) to[1] = (Floats)(early >> 16 | (late & 0xFFFF0000));
      }
    }
}

/* Puts a query's summed values back in their order. */
INLINE void interleave_features(float *sums, size_t count) {
  for (size_t start = 0; start < count; start += 2 * LANES) {
    float halves[2 * LANES];
    memcpy(halves, sums + start, sizeof halves);
    for (size_t i = 0; i < LANES; i++) sums[start + 2 * i] = halves[i], sums[start + 2 * i + 1] = halves[LANES + i];
  }
}

INLINE void gather_slab(const Span *span, const Floats *values, const float *weights, float *sums, const int W, const CacheType type) {
  Sums totals[MOST_QUERIES][MOST_WIDE];
  const uint8_t *parts[MOST_WIDE];
  UNROLL for (int w = 0; w < W; w++) parts[w] = (const uint8_t *)(values + w);
  UNROLL for (int q = 0; q < LATENT_QUERIES; q++)
    UNROLL for (int w = 0; w < W; w++) totals[q][w] = (Sums){0};
  const size_t words = divide_up(span->to - span->start, per_word(type));
  NO_UNROLL for (size_t i = 0; i < words; i++)
    accumulate(totals, weights + i, WEIGHT_STRIDE, parts, i * W * sizeof(Floats), LATENT_QUERIES, W, type);
  UNROLL for (int q = 0; q < LATENT_QUERIES; q++) {
    const float scale = type == FLOAT_CACHE ? 1 : weights[q * WEIGHT_STRIDE + WEIGHT_SCALE];
    UNROLL for (int w = 0; w < W; w++) save(sums + q * partial_floats(span->head_size) + w * LANES, read_sums(totals[q][w], type) * scale);
  }
}

INLINE void weigh_group(const Span *span, const Sight *sights, const float *features, float *weights, float *partials, const int W,
                        const CacheType type) {
  for (size_t position = span->from; position < span->to; position += W * LANES)
    score(span, position, features, weights, LATENT_QUERIES, W, type);
  weigh(span, sights, weights, partials, LATENT_QUERIES);
  if (type != FLOAT_CACHE) quantize_weights(span, weights, LATENT_QUERIES);
}

INLINE void attend_groups(const Attention *job, CachedHead head, size_t start, const Sight *sights, const float *features,
                          size_t groups, bool prefetching, float *partials, const CacheType type) {
  _Alignas(64) float weights[TILE_QUERIES * WEIGHT_STRIDE];
  Floats values[SPAN * MOST_WIDE];
  Span spans[LATENT_GROUPS];
  const int W = vectors_at_once(LATENT_QUERIES);
  const size_t stride = partial_floats(job->head_size), last = sights[groups * LATENT_QUERIES - 1].last;
  size_t first = 0; /* the groups before it lie before the span */
  while (sights[(first + 1) * LATENT_QUERIES - 1].last < start) first++;
  for (size_t g = first, q = g * LATENT_QUERIES; g < groups; g++, q += LATENT_QUERIES) {
    const size_t to = smaller(start + SPAN, sights[q + LATENT_QUERIES - 1].last + 1);
    spans[g] = (Span){.head = head, .head_size = job->head_size, .start = start, .from = start, .to = to, .last = last};
    weigh_group(spans + g, sights + q, features + q * FEATURE_STRIDE, weights + q * WEIGHT_STRIDE, partials + q * stride, W, type);
  }
  const size_t slab_bytes = head.page_bytes / (job->latent / (W * LANES));
  for (size_t feature = 0, slab = 0; feature < job->latent; feature += W * LANES, slab++) {
    for (size_t position = start; position < smaller(start + SPAN, last + 1); position += PAGE) {
      if (prefetching && position + SPAN <= last) prefetch_range((uintptr_t)page_of(&head, position + SPAN) + slab * slab_bytes, slab_bytes);
      transpose_page(page_of(&head, position), (2 * job->pairs + feature) / per_word(type), values + (position - start) / per_word(type) * W, W, type);
    }
    for (size_t g = first, q = g * LATENT_QUERIES; g < groups; g++, q += LATENT_QUERIES)
      gather_slab(spans + g, values, weights + q * WEIGHT_STRIDE, partials + q * stride + PARTIAL_SUMS + feature, W, type);
  }
}

/* A partial result for each query that sees the span, which the last one does. The queries and their results have room for
 * whole groups. */
static void attend_to_latents(const Attention *job, CachedHead head, size_t number, const Sight *sights, const float *features,
                              size_t count, bool prefetching, float *partials) {
  const size_t groups = divide_up(count, LATENT_QUERIES);
  if (job->cache_type == FLOAT_CACHE)
    attend_groups(job, head, number * SPAN, sights, features, groups, prefetching, partials, FLOAT_CACHE);
  else
    attend_groups(job, head, number * SPAN, sights, features, groups, prefetching, partials, INT16_CACHE);
}
