/* Spreading a sparse block's kept bytes with AVX2, for both x86 instruction sets. */
#pragma once

#include <immintrin.h>
#include <string.h>

#include "isa/spread_table.h"
#include "kernels.h"

INLINE __m128i spread_order(size_t first, size_t second) {
  const __m128 low = _mm_castsi128_ps(_mm_loadl_epi64((const __m128i *)spread_table.low[first]));
  return _mm_castps_si128(_mm_loadh_pi(low, (const __m64 *)spread_table.high[second]));
}

INLINE size_t two_bytes(const uint8_t *from) {
  uint16_t two;
  memcpy(&two, from, sizeof two);
  return two;
}

/* Loads are what limits this. Mask bytes are read in the pairs that lie between two middles, and split in registers. */
INLINE const uint8_t *spread_with_avx2(const uint8_t *masks, const uint8_t *kept, uint8_t *to, int lines, uint8_t fill) {
  size_t opening = masks[0];
  const uint8_t *middle = kept + __builtin_popcountll(opening);
  _Pragma("GCC unroll 16") for (int half = 0; half < 2 * lines; half++, masks += 4) {
    const size_t inner = two_bytes(masks + 1), outer = half + 1 < 2 * lines ? two_bytes(masks + 3) : masks[3];
    const uint8_t *second = middle + __builtin_popcountll(inner);
    const __m256i bytes = _mm256_set_m128i(_mm_loadu_si128((const __m128i *)(second - 8)),
                                           _mm_loadu_si128((const __m128i *)(middle - 8)));
    const __m256i order = _mm256_set_m128i(spread_order(inner >> 8, outer & 255), spread_order(opening, inner & 255));
    const __m256i codes = _mm256_xor_si256(_mm256_shuffle_epi8(bytes, order), _mm256_set1_epi8((char)fill));
    memcpy(to + 32 * half, &codes, sizeof codes);
    middle = second + __builtin_popcountll(outer);
    opening = outer >> 8;
  }
  return middle;
}
