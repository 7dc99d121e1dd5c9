/* What the x86 sets with 512-bit vectors share. */
#pragma once

enum { LANES = 16, FLOAT_ROWS = 6, TILE_PANELS = 2, ROW_PANELS = 4, MANY_REGISTERS = 1 };

#include <immintrin.h>

#include "generic/types.h"

typedef __m512i Integers;
#define X86(name) _mm512_##name

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE Ints widen_bytes(const void *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE Ints widen_pairs(const void *from) { return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
INLINE Words repeat_sixteen(const void *from) { return (Words)_mm512_broadcast_i32x4(_mm_loadu_si128(from)); }
INLINE Words shuffle_bytes(Words sixteen, Words picks) { return (Words)_mm512_shuffle_epi8((Integers)sixteen, (Integers)picks); }
/* LANES bytes, in every 128 bits. */
INLINE Integers repeat_bytes(const void *from) { return (Integers)repeat_sixteen(from); }

#ifdef WITH_VBMI2 /* the first processors with VNNI lack it */
#include "isa/plain_spreader.h"

INLINE void spread(Spreader *spreader, const int pair, uint8_t *to, const int bits) {
  const __m512i zeros = _mm512_set1_epi8((char)zero_byte(bits));
  UNROLL for (int line = 0; line < 2; line++) {
    uint64_t mask;
    memcpy(&mask, spreader->masks + 16 * pair + 8 * line, sizeof mask);
    __m512i bytes = {0};
    SETTLE(bytes); /* on AMD's processors the form that zeroes by itself waits for its register's old value */
    bytes = _mm512_mask_expand_epi8(bytes, mask, _mm512_loadu_si512(spreader->kept)) ^ zeros;
    memcpy(to + 64 * line, &bytes, sizeof bytes);
    spreader->kept += __builtin_popcountll(mask);
  }
}
#else
#include "isa/x86_spread.h"

/* Joined in registers: a load that spans two stores would wait for both to reach the cache. */
INLINE void spread(Spreader *spreader, const int pair, uint8_t *to, const int bits) {
  __m256i halves[4];
  spread_with_avx2(spreader, pair, halves, bits);
  UNROLL for (int line = 0; line < 2; line++) {
    const __m512i bytes = _mm512_inserti64x4(_mm512_castsi256_si512(halves[2 * line]), halves[2 * line + 1], 1);
    memcpy(to + 64 * line, &bytes, sizeof bytes);
  }
}
#endif
