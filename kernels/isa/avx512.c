/* AVX-512 with VNNI. */
#if defined(__x86_64__)

#ifdef WITH_VBMI2
#define KERNELS avx512_vbmi2_kernels
#else
#define KERNELS avx512_kernels
#endif
#define NAME "avx512"
enum { LANES = 16, TILE_ROWS = 6, FLOAT_ROWS = 6, TILE_PANELS = 2, ROW_PANELS = 4, MANY_REGISTERS = 1 };

#include "generic/types.h"
#include "isa/x86_quantize.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE Ints load_shorts(const void *from) { return (Ints)_mm512_cvtepi16_epi32(_mm256_loadu_si256(from)); }

INLINE void quantize_block(const float *values, InputBlock *block, int bits) {
  quantize_with_avx2(values, block, bits, false);
}

#ifdef WITH_VBMI2 /* the first processors with VNNI lack it */
#include "isa/plain_spreader.h"

INLINE void spread(Spreader *spreader, const int pair, uint8_t *to, const int bits) {
  const __m512i zeros = _mm512_set1_epi8((char)zero_byte(bits));
  UNROLL for (int line = 0; line < 2; line++) {
    uint64_t mask;
    memcpy(&mask, spreader->masks + 16 * pair + 8 * line, sizeof mask);
    const __m512i bytes = _mm512_maskz_expand_epi8(mask, _mm512_loadu_si512(spreader->kept)) ^ zeros;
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

INLINE Ints dot_start(int32_t correction, int bits) {
  (void)bits;
  return (Ints){0} + correction;
}

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, int bits) {
  (void)bits;
  const __m512i half = _mm512_dpbusd_epi32((__m512i)dot, (__m512i)first, _mm512_set1_epi32(four_codes(codes)));
  return (Ints)_mm512_dpbusd_epi32(half, (__m512i)second, _mm512_set1_epi32(four_codes(codes + 4)));
}

INLINE Ints dot_finish(Ints dot, int32_t correction, int bits) {
  (void)correction, (void)bits;
  return dot;
}

#include "generic/all.h"

#endif
