/* Spreading a sparse block's kept bytes with AVX2, for both x86 instruction sets.
 *
 * A pair of lines is 4 vectors. Each is one shuffle of one load, in which the low half's kept bytes end at the middle and
 * the high half's begin there. The number of instructions is what limits this, so the shuffles' orders are worked out
 * together from the mask, and one byte stands for each two places until the last step. */
#pragma once

#include <immintrin.h>

#include "generic/types.h"
#include "isa/spread_tables.h"

typedef struct {
  const uint8_t *masks, *kept; /* until the block ends, `kept` is the next load's middle */
  __m256i evens[8];            /* the even bytes of two vectors' orders: 8 of each in a half */
} Spreader;

INLINE __m256i bytes_at(const uint8_t *from) { return _mm256_loadu_si256((const __m256i *)from); }
INLINE __m256i look_up(const uint8_t *table, __m256i nibbles) { return _mm256_shuffle_epi8(bytes_at(table), nibbles); }

/* Of 2, 4 or 8 bytes. GCC would spend a second instruction on the load or on clearing the result. */
INLINE size_t set_bits(const uint8_t *from, const size_t bytes) {
  size_t count;
  if (bytes == 2) return (size_t)__builtin_popcount(from[0] | from[1] << 8);
  if (bytes == 4)
    __asm__("popcnt %1, %k0" : "=r"(count) : "m"(*(const uint8_t(*)[4])from) : "cc");
  else
    __asm__("popcnt %1, %0" : "=r"(count) : "m"(*(const uint8_t(*)[8])from) : "cc");
  return count;
}

/* Each step waits for the one before, so each is taken for all pairs at once. In a pair's `nibbles` and `ends`, byte
 * 4v + n of a half is for nibble n of that half of vector v. */
INLINE Spreader start_spreading(const uint8_t *masks, const int bits) {
  const SpreadTables *const tables = &spread_tables;
  Spreader spreader = {.masks = masks, .kept = masks + mask_bytes(bits) + set_bits(masks, 2)};
  __m256i nibbles[4], ends[4]; /* the latter: where each nibble's kept bytes end, from the middle */
  UNROLL for (int pair = 0; pair < bits / 2; pair++) {
    const __m256i all = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(masks + 16 * pair)));
    const __m256i split = _mm256_shuffle_epi8(all, bytes_at(tables->doubling)) & bytes_at(tables->nibble_bits);
    nibbles[pair] = _mm256_maddubs_epi16(split, bytes_at(tables->nibble_shifts));
  }
  UNROLL for (int pair = 0; pair < bits / 2; pair++) /* times 0x01010101: the running sums of 4 bytes */
    ends[pair] = _mm256_mullo_epi32(look_up(tables->counts, nibbles[pair]), bytes_at(tables->ones));
  UNROLL for (int pair = 0; pair < bits / 2; pair++)
    ends[pair] = _mm256_sub_epi8(ends[pair], _mm256_shuffle_epi8(ends[pair], bytes_at(tables->totals)));
  UNROLL for (int pair = 0; pair < bits / 2; pair++) {
    const __m256i first = _mm256_add_epi8(ends[pair], look_up(tables->evens[0], nibbles[pair]));
    const __m256i third = _mm256_add_epi8(ends[pair], look_up(tables->evens[1], nibbles[pair]));
    spreader.evens[2 * pair] = _mm256_unpacklo_epi8(first, third);
    spreader.evens[2 * pair + 1] = _mm256_unpackhi_epi8(first, third);
  }
  return spreader;
}

INLINE void spread_with_avx2(Spreader *spreader, const int pair, __m256i to[4], const int bits) {
  const __m256i zeros = bytes_at(spread_tables.zeros[bits == 4]);
  UNROLL for (int line = 2 * pair; line < 2 * pair + 2; line++, to += 2) {
    const __m256i even = spreader->evens[line], odd = _mm256_add_epi8(even, bytes_at(spread_tables.even_to_odd));
    const uint8_t *after = spreader->masks + 8 * line + 2; /* the mask of what follows the first load's middle */
    const uint8_t *first = spreader->kept, *second = first + set_bits(after, 4);
    to[0] = _mm256_shuffle_epi8(bytes_at(first - 16), _mm256_unpacklo_epi8(even, odd)) ^ zeros;
    to[1] = _mm256_shuffle_epi8(bytes_at(second - 16), _mm256_unpackhi_epi8(even, odd)) ^ zeros;
    spreader->kept = line + 1 < bits ? first + set_bits(after, 8) : second + set_bits(after + 4, 2);
  }
}
