/* Spreading a sparse block's kept bytes with AVX2, for both x86 instruction sets. */
#pragma once

#include <immintrin.h>
#include <string.h>

#include "isa/spread_table.h"
#include "kernels.h"

INLINE __m256i load_two(const uint8_t *low, const uint8_t *high) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)low)),
                                 _mm_loadu_si128((const __m128i *)high), 1);
}

INLINE const uint8_t *spread_with_avx2(const uint8_t *masks, const uint8_t *kept, uint8_t *to, int lines, uint8_t fill) {
  const uint8_t *first = spread_first[0], *second = spread_second[0];
  _Pragma("GCC unroll 16") for (int half = 0; half < 2 * lines; half++) {
    uint32_t mask;
    memcpy(&mask, masks + 4 * half, sizeof mask);
    const __m256i order = _mm256_add_epi8(load_two(first + (mask << 4 & 0xFF0), first + (mask >> 12 & 0xFF0)),
                                          load_two(second + (mask >> 4 & 0xFF0), second + (mask >> 20 & 0xFF0)));
    const __m256i bytes = _mm256_shuffle_epi8(load_two(kept, kept + __builtin_popcount(mask & 0xFFFF)), order);
    _mm256_storeu_si256((__m256i *)(to + 32 * half), _mm256_xor_si256(bytes, _mm256_set1_epi8((char)fill)));
    kept += __builtin_popcount(mask);
  }
  return kept;
}
