/* Quantizing activations with AVX2, for every x86 instruction set. Eight blocks go together, one in each lane where a
 * step concerns a whole block: alone, each step would wait for the one before. */
#pragma once

#include <immintrin.h>

#include "generic/types.h"

_Static_assert(PIECE_BLOCKS == 8, "a block to a lane");

INLINE __m256 both_halves(__m256 v) { return _mm256_permute2f128_ps(v, v, 1); }

INLINE __m256i combine(__m256i a, __m256i b, const bool adding) {
  return adding ? _mm256_add_epi32(a, b) : _mm256_max_epi32(a, b);
}

/* Lane i of the result is the sum, or else the largest, of the lanes of v[i]. */
INLINE __m256i reduce_each(const __m256i v[8], const bool adding) {
  __m256i twos[4], fours[2];
  UNROLL for (int i = 0; i < 4; i++) {
    const __m256i a = v[2 * i], b = v[2 * i + 1];
    twos[i] = combine(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b), adding);
  }
  UNROLL for (int i = 0; i < 2; i++) {
    const __m256i a = twos[2 * i], b = twos[2 * i + 1];
    fours[i] = combine(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), adding);
  }
  const __m256i a = fours[0], b = fours[1];
  return combine(_mm256_permute2x128_si256(a, b, 0x20), _mm256_permute2x128_si256(a, b, 0x31), adding);
}

/* By lane, the largest size that the block's scale must cover. Sizes are compared as integers, so that NaN wins. */
INLINE __m256i block_sizes(const float *values, const int together) {
  const __m256 sign = _mm256_set1_ps(-0.0f);
  __m256i top = _mm256_castps_si256(_mm256_set1_ps(1e-30f));
  UNROLL for (int i = 0; i < 4; i++) {
    const __m256 v = _mm256_loadu_ps(values + 8 * i);
    __m256 size = _mm256_andnot_ps(sign, v);
    if (together > 1) { /* the larger of the positive and the negative sum is (sum of sizes + size of sum) / 2 */
      __m256 sum = _mm256_add_ps(v, _mm256_permute_ps(v, 0xB1));
      size = _mm256_add_ps(size, _mm256_permute_ps(size, 0xB1));
      if (together == 4) sum = _mm256_add_ps(sum, both_halves(sum)), size = _mm256_add_ps(size, both_halves(size));
      size = _mm256_add_ps(size, _mm256_andnot_ps(sign, sum));
    }
    top = _mm256_max_epi32(top, _mm256_castps_si256(size));
  }
  return top;
}

/* Returns the codes' sum, by lane. */
INLINE __m256i round_block(const float *values, float inverse, int8_t *to) {
  __m256i codes[4];
  UNROLL for (int i = 0; i < 4; i++) codes[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(values + 8 * i) * inverse);
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
  _mm256_storeu_si256((__m256i *)to, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  return _mm256_add_epi32(_mm256_add_epi32(codes[0], codes[1]), _mm256_add_epi32(codes[2], codes[3]));
}

/* The scale leaves room for 16-bit sums of `together` products with unsigned bytes. If that is 4, then among codes 0, 1,
 * 4, 5 and among codes 2, 3, 6, 7 of every eight, those of one sign add up to at most 128, and 128 * 255 < 2^15.
 * If it is 2, that holds for each pair of neighbours.
 * A correction `in_halves` is two int16: one for codes 0 and 1 of every four, and one for codes 2 and 3. */
INLINE void quantize_with_avx2(const float *values, size_t count, InputBlock *blocks, size_t stride, int bits,
                               const int together, const bool in_halves) {
  __m256i each[8];
  UNROLL for (int i = 0; i < 8; i++) each[i] = block_sizes(values + i * BLOCK, together);
  const __m256 tops = _mm256_castsi256_ps(reduce_each(each, false));
  /* Rounding four codes adds at most 2 to their sum, which is an integer: 126.9 becomes at most 128.
   * Values that are not finite must reach the output, not be rounded away: they make the scale NaN. */
  const __m256 scales = tops * (together > 1 ? 0.5f / 126.9f : 1 / 127.0f) + tops * 0.0f;
  float scale[8], inverse[8];
  _mm256_storeu_ps(scale, scales);
  _mm256_storeu_ps(inverse, 1.0f / scales);
  UNROLL for (size_t i = 0; i < 8; i++)
    if (i < count) each[i] = round_block(values + i * BLOCK, inverse[i], blocks[i * stride].codes);
  if (in_halves)
    UNROLL for (int i = 0; i < 8; i++) each[i] = _mm256_sllv_epi32(each[i], _mm256_setr_epi32(0, 0, 16, 16, 0, 0, 16, 16));
  __m256i corrections = _mm256_mullo_epi32(reduce_each(each, true), _mm256_set1_epi32(-(1 << (bits - 1))));
  if (in_halves) /* a negative low half has borrowed one from the high half */
    corrections = _mm256_sub_epi16(corrections, _mm256_slli_epi32(_mm256_srai_epi16(corrections, 15), 16));
  int32_t correction[8];
  _mm256_storeu_si256((__m256i *)correction, corrections);
  for (size_t i = 0; i < count; i++) {
    blocks[i * stride].scale = scale[i];
    blocks[i * stride].correction = correction[i];
  }
}
