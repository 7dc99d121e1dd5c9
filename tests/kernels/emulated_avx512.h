/* Lets the AVX-512 kernels run on an AVX2 processor. The compiler splits their generic vectors by itself; the few
 * intrinsics that they name are replaced here by loops that follow Intel's descriptions. */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EMULATED static inline __attribute__((always_inline))
#define LANES_OF(type, name, vector) type name[sizeof vector / sizeof(type)]; memcpy(name, &vector, sizeof vector)

EMULATED __m512 emulated_fmadd(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = fmaf(a[i], b[i], c[i]);
  return c;
}

EMULATED __m512 emulated_max(__m512 a, __m512 b) {
  for (int i = 0; i < 16; i++) b[i] = a[i] > b[i] ? a[i] : b[i];
  return b;
}

EMULATED __m512 emulated_cvtph(__m256i a) {
  LANES_OF(uint16_t, halves, a);
  __m512 result = {0};
  for (int i = 0; i < 16; i++) result[i] = _cvtsh_ss(halves[i]);
  return result;
}

EMULATED __m512i emulated_load(const void *from) {
  __m512i result;
  memcpy(&result, from, sizeof result);
  return result;
}

EMULATED __m512i emulated_cvtepi16(__m256i a) {
  LANES_OF(int16_t, shorts, a);
  int32_t result[16];
  for (int i = 0; i < 16; i++) result[i] = shorts[i];
  return emulated_load(result);
}

EMULATED __m512i emulated_set1(int32_t value) { return (__m512i)((__v16si){0} + value); }

EMULATED __m512i emulated_insert(__m512i a, __m256i b, int half) {
  memcpy((char *)&a + 32 * half, &b, sizeof b);
  return a;
}

static __attribute__((noinline)) __m512i emulated_dpbusd(__m512i source, __m512i a, __m512i b) {
  LANES_OF(int32_t, sums, source);
  LANES_OF(uint8_t, unsigned_bytes, a);
  LANES_OF(int8_t, signed_bytes, b);
  for (int i = 0; i < 64; i++) sums[i / 4] += unsigned_bytes[i] * signed_bytes[i];
  return emulated_load(sums);
}

EMULATED __m512i emulated_expand(uint64_t mask, __m512i a) {
  LANES_OF(uint8_t, bytes, a);
  uint8_t result[64];
  for (int i = 0, next = 0; i < 64; i++) result[i] = mask >> i & 1 ? bytes[next++] : 0;
  return emulated_load(result);
}

#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_max_ps emulated_max
#define _mm512_cvtph_ps emulated_cvtph
#define _mm512_loadu_si512 emulated_load
#define _mm512_cvtepi16_epi32 emulated_cvtepi16
#define _mm512_set1_epi32 emulated_set1
#define _mm512_set1_epi8(value) emulated_set1((int32_t)(0x01010101u * (uint8_t)(value)))
#define _mm512_castsi256_si512(a) emulated_insert(emulated_set1(-1), a, 0)
#define _mm512_inserti64x4 emulated_insert
#define _mm512_dpbusd_epi32 emulated_dpbusd
#define _mm512_maskz_expand_epi8 emulated_expand
#define __builtin_cpu_supports(feature) (strcmp(feature, "avx512vbmi2") || !getenv("STILLSHAPE_TEST_WITHOUT_VBMI2"))
