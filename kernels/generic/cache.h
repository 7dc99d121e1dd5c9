/* Writing one token's key and value into the cache. kernels.h gives the layout. */
#pragma once

#include "generic/norm.h"

typedef struct {
  uint8_t *pages;
  size_t padded, page_bytes, values_at, scales_at; /* the last two are offsets within a page */
} CachedHead;

INLINE CachedHead cached_head(const Attention *job, size_t row, size_t kv_head) {
  const size_t padded = padded_head(job->head_size), bytes = position_bytes(job->head_size, job->quantized_cache);
  const size_t half = PAGE * padded * (job->quantized_cache ? 2 : 4);
  uint8_t *pages = job->cache + ((size_t)job->slots[row] * job->kv_heads + kv_head) * job->capacity * bytes;
  return (CachedHead){pages, padded, PAGE * bytes, half, 2 * half};
}

/* Head number `head` of a row's queries, keys and values. */
INLINE const float *projected_head(const Attention *job, size_t row, size_t head) {
  return job->qkv + (row * (job->heads + 2 * job->kv_heads) + head) * job->head_size;
}

/* A query or key, normalized and rotated. */
static void position_head(const Attention *job, const Norm *norm, size_t row, size_t head, float *to) {
  normalize(norm, projected_head(job, row, head), to, job->head_size);
  const size_t pairs = job->pairs;
  for (size_t i = 0; i < pairs; i += LANES) {
    const float *turn = job->rotation + row * 2 * pairs + i;
    const Floats cosine = load_some(turn, pairs - i), sine = load_some(turn + pairs, pairs - i);
    const Floats x = load_some(to + i, pairs - i), y = load_some(to + pairs + i, pairs - i);
    save_some(to + i, x * cosine - y * sine, pairs - i);
    save_some(to + pairs + i, y * cosine + x * sine, pairs - i);
  }
}

/* Writes int16 codes `stride` apart, and their scale, which is NaN if the head is not finite. */
INLINE void quantize_head(const float *head, size_t padded, uint8_t *codes, size_t stride, uint8_t *scale_at) {
  Floats top = splat(1e-30f), poison = {0};
  for (size_t i = 0; i < padded; i += LANES) {
    top = maximum(top, magnitude(load(head + i)));
    poison += load(head + i) * 0.0f;
  }
  const float scale = max_lane(top) / 32767 + sum_lanes(poison), inverse = 1 / scale;
  memcpy(scale_at, &scale, sizeof scale);
  for (size_t i = 0; i < padded; i += LANES) {
    const Ints rounded = round_to_ints(load(head + i) * inverse);
    UNROLL for (size_t lane = 0; lane < LANES; lane++) {
      const int16_t code = (int16_t)rounded[lane];
      memcpy(codes + (i + lane) * stride * sizeof code, &code, sizeof code);
    }
  }
}

static void store(const Attention *job, size_t row, size_t kv_head) {
  const CachedHead head = cached_head(job, row, kv_head);
  const size_t position = (size_t)job->positions[row], lane = position % PAGE, size = job->head_size;
  uint8_t *page = head.pages + position / PAGE * head.page_bytes;
  float key[MAX_HEAD], value[MAX_HEAD];
  position_head(job, &job->k_norm, row, job->heads + kv_head, key);
  memcpy(value, projected_head(job, row, job->heads + job->kv_heads + kv_head), size * sizeof(float));
  for (size_t i = size; i < head.padded; i++) key[i] = value[i] = 0;

  if (job->quantized_cache) {
    uint8_t *scales = page + head.scales_at + lane * 4;
    quantize_head(key, head.padded, page + lane * 2, PAGE, scales);
    quantize_head(value, head.padded, page + head.values_at + lane * head.padded * 2, 1, scales + PAGE * 4);
  } else {
    for (size_t i = 0; i < head.padded; i++) memcpy(page + (i * PAGE + lane) * 4, key + i, 4);
    memcpy(page + head.values_at + lane * head.padded * 4, value, head.padded * 4);
  }
}
