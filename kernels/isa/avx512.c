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
#include "isa/x86_spread.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE Ints load_shorts(const void *from) { return (Ints)_mm512_cvtepi16_epi32(_mm256_loadu_si256(from)); }

INLINE void quantize_block(const float *values, InputBlock *block, int bits) {
  quantize_with_avx2(values, block, bits, false);
}

INLINE const uint8_t *spread(const uint8_t *masks, const uint8_t *kept, uint8_t *to, int lines, uint8_t fill) {
#ifdef WITH_VBMI2 /* the first processors with VNNI lack it */
  const __m512i fills = _mm512_set1_epi8((char)fill);
  _Pragma("GCC unroll 8") for (int line = 0; line < lines; line++) {
    uint64_t mask;
    memcpy(&mask, masks + 8 * line, sizeof mask);
    const __m512i bytes = _mm512_maskz_expand_epi8(mask, _mm512_loadu_si512(kept)) ^ fills;
    memcpy(to + 64 * line, &bytes, sizeof bytes);
    kept += __builtin_popcountll(mask);
  }
  return kept;
#else
  return spread_with_avx2(masks, kept, to, lines, fill);
#endif
}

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
