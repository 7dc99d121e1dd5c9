/* Quantizing a block of activations with AVX2, for both x86 instruction sets. */
#pragma once

#include <immintrin.h>

#include "kernels.h"

INLINE __m256 both_halves(__m256 v) { return _mm256_permute2f128_ps(v, v, 1); }

/* With `narrow_sums`, the scale leaves room for 16-bit sums of four products with unsigned bytes: among codes 0, 1, 4, 5
 * and among codes 2, 3, 6, 7 of every eight, those of one sign add up to at most 128, and 128 * 255 < 2^15. */
INLINE void quantize_with_avx2(const float *values, InputBlock *block, int bits, bool narrow_sums) {
  const __m256 zero = _mm256_setzero_ps(), sign = _mm256_set1_ps(-0.0f);
  __m256 v[4], top = _mm256_set1_ps(1e-30f), poison = zero;
  for (int i = 0; i < 4; i++) {
    v[i] = _mm256_loadu_ps(values + 8 * i);
    poison = _mm256_fmadd_ps(v[i], zero, poison);
    __m256 size = _mm256_andnot_ps(sign, v[i]);
    if (narrow_sums) { /* the larger of the positive and the negative sum is (sum of sizes + size of sum) / 2 */
      __m256 sum = _mm256_add_ps(v[i], _mm256_permute_ps(v[i], 0xB1));
      size = _mm256_add_ps(size, _mm256_permute_ps(size, 0xB1));
      sum = _mm256_andnot_ps(sign, _mm256_add_ps(sum, both_halves(sum)));
      size = _mm256_add_ps(_mm256_add_ps(size, both_halves(size)), sum);
    }
    top = _mm256_max_ps(top, size);
  }
  top = _mm256_max_ps(top, both_halves(top));
  top = _mm256_max_ps(top, _mm256_permute_ps(top, 0x4E));
  top = _mm256_max_ps(top, _mm256_permute_ps(top, 0xB1));
  /* Rounding four codes adds at most 2 to their sum, which is an integer: 126.9 becomes at most 128. */
  const __m256 scale = _mm256_mul_ps(top, _mm256_set1_ps(narrow_sums ? 0.5f / 126.9f : 1 / 127.0f));
  const __m256 inverse = _mm256_div_ps(_mm256_set1_ps(1), scale);
  __m256i codes[4];
  for (int i = 0; i < 4; i++) codes[i] = _mm256_cvtps_epi32(_mm256_mul_ps(v[i], inverse));
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
  _mm256_storeu_si256((__m256i *)block->codes, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));

  const __m256i quarters = _mm256_sad_epu8(_mm256_xor_si256(packed, _mm256_set1_epi8(-128)), _mm256_setzero_si256());
  const __m128i halves = _mm_add_epi32(_mm256_castsi256_si128(quarters), _mm256_extracti128_si256(quarters, 1));
  const int32_t total = _mm_cvtsi128_si32(halves) + _mm_extract_epi32(halves, 2) - 128 * BLOCK;
  block->correction = -total * (1 << (bits - 1));
  /* Values that are not finite must reach the output, not be rounded away. */
  const bool finite = !_mm256_movemask_ps(_mm256_cmp_ps(poison, poison, _CMP_UNORD_Q));
  block->scale = finite ? _mm256_cvtss_f32(scale) : __builtin_nanf("");
}
