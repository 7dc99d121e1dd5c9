/* AVX2 with FMA and F16C. Byte products are summed in 16 bits for as long as that provably cannot saturate. */
#if defined(__x86_64__)

#define KERNELS avx2_kernels
#define NAME "avx2"
enum { LANES = 8, TILE_ROWS = 3, FLOAT_ROWS = 6, TILE_PANELS = 1, ROW_PANELS = 3, MANY_REGISTERS = 0 };

#include "generic/types.h"
#include "isa/x86_quantize.h"
#include "isa/x86_spread.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE Ints load_shorts(const void *from) { return (Ints)_mm256_cvtepi16_epi32(_mm_loadu_si128(from)); }

INLINE void quantize_block(const float *values, InputBlock *block, int bits) {
  quantize_with_avx2(values, block, bits, bits > 4);
}

INLINE void spread(Spreader *spreader, const int pair, uint8_t *to, const int bits) {
  __m256i vectors[4];
  spread_with_avx2(spreader, pair, vectors, bits);
  UNROLL for (int v = 0; v < 4; v++) memcpy(to + 32 * v, vectors + v, 32);
}

INLINE __m256i widen(__m256i shorts) { return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

/* With 4-bit weights a whole block stays in 16 bits: 16 * 15 * 127 < 2^15. */
INLINE Ints dot_start(int32_t correction, int bits) { return (Ints)_mm256_set1_epi32(bits == 4 ? 0 : correction); }

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, int bits) {
  const __m256i low = _mm256_maddubs_epi16((__m256i)first, _mm256_set1_epi32(four_codes(codes)));
  const __m256i high = _mm256_maddubs_epi16((__m256i)second, _mm256_set1_epi32(four_codes(codes + 4)));
  const __m256i both = _mm256_add_epi16(low, high);
  dot = (Ints)(bits == 4 ? _mm256_add_epi16((__m256i)dot, both) : _mm256_add_epi32((__m256i)dot, widen(both)));
  __asm__("" : "+x"(dot)); /* or the compiler delays the additions and runs out of registers */
  return dot;
}

INLINE Ints dot_finish(Ints dot, int32_t correction, int bits) {
  return bits == 4 ? (Ints)widen((__m256i)dot) + correction : dot;
}

#include "generic/all.h"

#endif
