/* What the x86 sets with 256-bit vectors share. */
#pragma once

enum { LANES = 8, TILE_ROWS = 4, FLOAT_ROWS = 6, TILE_PANELS = 1, ROW_PANELS = 4, MANY_REGISTERS = 0 };
#define DIRECT_TILES

#include "isa/x86_spread.h"

typedef __m256i Integers;
#define X86(name) _mm256_##name

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE Ints widen_bytes(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE Ints widen_pairs(const void *from) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE Words repeat_sixteen(const void *from) { return (Words)_mm256_broadcastsi128_si256(_mm_loadu_si128(from)); }
INLINE Words shuffle_bytes(Words sixteen, Words picks) { return (Words)_mm256_shuffle_epi8((Integers)sixteen, (Integers)picks); }
/* LANES bytes, in every 128 bits. */
INLINE Integers repeat_bytes(const void *from) { return _mm256_broadcastq_epi64(_mm_loadl_epi64(from)); }

INLINE void spread(Spreader *spreader, const int pair, uint8_t *to, const int bits) {
  __m256i vectors[4];
  spread_with_avx2(spreader, pair, vectors, bits);
  UNROLL for (int v = 0; v < 4; v++) memcpy(to + 32 * v, vectors + v, 32);
}
