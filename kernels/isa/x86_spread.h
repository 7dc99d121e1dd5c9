/* Spreading a sparse block's kept bytes with AVX2, for both x86 instruction sets.
 *
 * A pair of lines is 4 vectors. Each is one shuffle of one load, in which the low half's kept bytes end at the middle and
 * the high half's begin there. The 4 orders are worked out together from the pair's 32 nibbles of mask, since looking
 * them up in memory takes half as many instructions again. */
#pragma once

#include <immintrin.h>

#include "generic/types.h"
#include "isa/spread_tables.h"

/* In a pair's vectors, byte 4v + n of a half is for nibble n of that half of vector v. */
typedef struct {
  const uint8_t *masks, *kept; /* until the block ends, `kept` is the next load's middle */
  __m256i nibbles[4];
  __m256i ends[4]; /* where each nibble's kept bytes end, from the middle */
} Spreader;

INLINE __m256i bytes_at(const uint8_t *from) { return _mm256_loadu_si256((const __m256i *)from); }

INLINE size_t set_bits(const uint8_t *from, const size_t bytes) {
  uint64_t bits = 0;
  memcpy(&bits, from, bytes);
  return (size_t)__builtin_popcountll(bits);
}

/* Each step waits for the one before, so each is taken for all pairs at once. */
INLINE Spreader start_spreading(const uint8_t *masks, const int bits) {
  const SpreadTables *const tables = &spread_tables;
  Spreader spreader = {.masks = masks, .kept = masks + mask_bytes(bits) + set_bits(masks, 2)};
  __m256i *const nibbles = spreader.nibbles, *const ends = spreader.ends;
  UNROLL for (int pair = 0; pair < bits / 2; pair++) {
    const __m256i all = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)masks + pair));
    const __m256i split = _mm256_shuffle_epi8(all, bytes_at(tables->doubling)) & bytes_at(tables->nibble_bits);
    nibbles[pair] = _mm256_maddubs_epi16(split, bytes_at(tables->nibble_shifts));
  }
  UNROLL for (int pair = 0; pair < bits / 2; pair++) /* times 0x01010101: the running sums of 4 bytes */
    ends[pair] = _mm256_mullo_epi32(_mm256_shuffle_epi8(bytes_at(tables->counts), nibbles[pair]), bytes_at(tables->ones));
  UNROLL for (int pair = 0; pair < bits / 2; pair++)
    ends[pair] = _mm256_sub_epi8(ends[pair], _mm256_shuffle_epi8(ends[pair], bytes_at(tables->totals)));
  return spreader;
}

INLINE void spread_with_avx2(Spreader *spreader, const int pair, __m256i to[4], const int bits) {
  __m256i by_bit[4];
  UNROLL for (int bit = 0; bit < 4; bit++) {
    const __m256i places = _mm256_shuffle_epi8(bytes_at(spread_tables.places[bit]), spreader->nibbles[pair]);
    by_bit[bit] = _mm256_add_epi8(spreader->ends[pair], places);
  }
  const __m256i front[] = {_mm256_unpacklo_epi8(by_bit[0], by_bit[1]), _mm256_unpackhi_epi8(by_bit[0], by_bit[1])};
  const __m256i back[] = {_mm256_unpacklo_epi8(by_bit[2], by_bit[3]), _mm256_unpackhi_epi8(by_bit[2], by_bit[3])};
  UNROLL for (int v = 0; v < 4; v++) {
    const __m256i order =
        v % 2 ? _mm256_unpackhi_epi16(front[v / 2], back[v / 2]) : _mm256_unpacklo_epi16(front[v / 2], back[v / 2]);
    to[v] = _mm256_shuffle_epi8(bytes_at(spreader->kept - 16), order) ^ bytes_at(spread_tables.zeros[bits == 4]);
    const size_t at = (size_t)(16 * pair + 4 * v + 2); /* this high half's mask, and the next low half's */
    spreader->kept += set_bits(spreader->masks + at, smaller(4, mask_bytes(bits) - at));
  }
}
