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

/* `together` is how many products must have room in a sum of 16 bits. A sum is of codes 0 and 1 of every four, or of codes
 * 2 and 3.
 *    2, 4   for unsigned bytes: among so many neighbours in a sum, those of one sign add up to at most 128. 128 * 255 < 2^15
 *    16     for values up to 32 in size: the sizes of a whole block's add up to at most 1023. Few blocks come near that
 * A correction `in_shorts` is two int16, one for each of those sums. Otherwise `bias` is added to it. */
typedef struct {
  int together;
  bool in_shorts;
  int32_t bias;
} InputRounding;

/* By lane, the largest size that the block's scale must cover. Sizes are compared as integers, so that NaN wins. */
INLINE __m256i block_sizes(const float *values, const int together) {
  const __m256 sign = _mm256_set1_ps(-0.0f);
  __m256i top = _mm256_castps_si256(_mm256_set1_ps(1e-30f));
  __m256 total = _mm256_setzero_ps();
  UNROLL for (int i = 0; i < 4; i++) {
    const __m256 v = _mm256_loadu_ps(values + 8 * i);
    __m256 size = _mm256_andnot_ps(sign, v);
    if (together == 2 || together == 4) { /* the larger of the positive and the negative sum is (sum of sizes + size of sum) / 2 */
      __m256 sum = _mm256_add_ps(v, _mm256_permute_ps(v, 0xB1));
      size = _mm256_add_ps(size, _mm256_permute_ps(size, 0xB1));
      if (together == 4) sum = _mm256_add_ps(sum, both_halves(sum)), size = _mm256_add_ps(size, both_halves(size));
      size = _mm256_add_ps(size, _mm256_andnot_ps(sign, sum));
    }
    top = _mm256_max_epi32(top, _mm256_castps_si256(size));
    total = _mm256_add_ps(total, size);
  }
  if (together < 16) return top;
  total = _mm256_add_ps(total, _mm256_permute_ps(total, 0xB1));
  /* Rounding 16 codes adds at most 8 to their sizes. */
  return _mm256_max_epi32(top, _mm256_castps_si256(_mm256_add_ps(total, both_halves(total)) * (127 / 1015.0f)));
}

/* Sets the sums of the codes in each half of the block, by lane. */
INLINE void round_block(const float *values, float inverse, int8_t *to, __m256i *first_half, __m256i *second_half) {
  __m256i codes[4];
  UNROLL for (int i = 0; i < 4; i++) codes[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(values + 8 * i) * inverse);
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
  _mm256_storeu_si256((__m256i *)to, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  *first_half = _mm256_add_epi32(codes[0], codes[1]);
  *second_half = _mm256_add_epi32(codes[2], codes[3]);
}

/* One step's extras in each block, from the sums by lane of its codes. */
INLINE void save_extras(__m256i each[8], int step, size_t count, InputBlock *blocks, size_t stride, Layout layout,
                        const InputRounding rounding) {
  if (has_minima(layout)) {
    int32_t totals[8];
    _mm256_storeu_si256((__m256i *)totals, reduce_each(each, true));
    for (size_t i = 0; i < count; i++) {
      InputBlock *block = input_at(blocks, i * stride, layout);
      block->extras[steps_in_block(layout) + step].sum = (float)totals[i] * block->scale;
    }
  }
  if (rounding.in_shorts)
    UNROLL for (int i = 0; i < 8; i++) each[i] = _mm256_sllv_epi32(each[i], _mm256_setr_epi32(0, 0, 16, 16, 0, 0, 16, 16));
  __m256i corrections = _mm256_mullo_epi32(reduce_each(each, true), _mm256_set1_epi32(-value_offset(layout)));
  if (rounding.in_shorts) /* a negative low half has borrowed one from the high half */
    corrections = _mm256_sub_epi16(corrections, _mm256_slli_epi32(_mm256_srai_epi16(corrections, 15), 16));
  int32_t correction[8];
  _mm256_storeu_si256((__m256i *)correction, _mm256_add_epi32(corrections, _mm256_set1_epi32(rounding.bias)));
  for (size_t i = 0; i < count; i++) input_at(blocks, i * stride, layout)->extras[step].correction = correction[i];
}

INLINE void quantize_with_avx2(const float *values, size_t count, InputBlock *blocks, size_t stride, Layout layout,
                               const InputRounding rounding) {
  __m256i each[8], later[8];
  UNROLL for (int i = 0; i < 8; i++) each[i] = later[i] = block_sizes(values + i * BLOCK, rounding.together);
  const __m256 tops = _mm256_castsi256_ps(reduce_each(each, false));
  /* Rounding four codes adds at most 2 to their sum, which is an integer: 126.9 becomes at most 128.
   * Values that are not finite must reach the output, not be rounded away: they make the scale NaN. */
  const __m256 scales = tops * (rounding.together == 2 || rounding.together == 4 ? 0.5f / 126.9f : 1 / 127.0f) + tops * 0.0f;
  float scale[8], inverse[8];
  _mm256_storeu_ps(scale, scales);
  _mm256_storeu_ps(inverse, 1.0f / scales);
  UNROLL for (size_t i = 0; i < 8; i++) {
    if (i >= count) continue;
    InputBlock *block = input_at(blocks, i * stride, layout);
    block->scale = scale[i];
    round_block(values + i * BLOCK, inverse[i], block->codes, each + i, later + i);
  }
  if (steps_in_block(layout) == 2)
    save_extras(later, 1, count, blocks, stride, layout, rounding);
  else
    UNROLL for (int i = 0; i < 8; i++) each[i] = _mm256_add_epi32(each[i], later[i]);
  save_extras(each, 0, count, blocks, stride, layout, rounding);
}
