/* Lets the AVX-512 and VNNI kernels run on AVX2 alone. The compiler splits their generic vectors by itself; the few
 * intrinsics that they name are replaced here by loops that follow Intel's descriptions. */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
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

EMULATED __m512i emulated_widen_bytes(__m128i a) {
  LANES_OF(int8_t, bytes, a);
  __v16si result = {0};
  for (int i = 0; i < 16; i++) result[i] = bytes[i];
  return (__m512i)result;
}

EMULATED __m512i emulated_widen_to_shorts(__m256i a) {
  LANES_OF(int8_t, bytes, a);
  __v32hi result = {0};
  for (int i = 0; i < 32; i++) result[i] = bytes[i];
  return (__m512i)result;
}

EMULATED __m512i emulated_load(const void *from) {
  __m512i result;
  memcpy(&result, from, sizeof result);
  return result;
}

EMULATED __m512i emulated_set1(int32_t value) { return (__m512i)((__v16si){0} + value); }

EMULATED __m512i emulated_repeat(__m128i a) {
  const __m128i quarters[] = {a, a, a, a};
  return emulated_load(quarters);
}

EMULATED __m512i emulated_insert(__m512i a, __m256i b, int half) {
  memcpy((char *)&a + 32 * half, &b, sizeof b);
  return a;
}

#define DOT_PRODUCT(name, Vector, Left, Right)                                    \
  static __attribute__((noinline)) Vector name(Vector source, Vector a, Vector b) { \
    LANES_OF(uint32_t, sums, source);                                             \
    LANES_OF(Left, left, a);                                                      \
    LANES_OF(Right, right, b);                                                    \
    for (size_t i = 0; i < sizeof a / sizeof(Left); i++) sums[i * sizeof(Left) / 4] += (uint32_t)(left[i] * right[i]); \
    memcpy(&source, sums, sizeof source);                                         \
    return source;                                                                \
  }
DOT_PRODUCT(emulated_dpbusd, __m512i, uint8_t, int8_t)
DOT_PRODUCT(emulated_dpwssd, __m512i, int16_t, int16_t)
DOT_PRODUCT(emulated_dpbusd_256, __m256i, uint8_t, int8_t)
DOT_PRODUCT(emulated_dpwssd_256, __m256i, int16_t, int16_t)

/* These treat each half as AVX2 does. */
#define BY_HALVES(name)                                                 \
  static __attribute__((noinline)) __m512i emulated_##name(__m512i a, __m512i b) { \
    LANES_OF(__m256i, left, a);                                         \
    LANES_OF(__m256i, right, b);                                        \
    for (int i = 0; i < 2; i++) left[i] = _mm256_##name(left[i], right[i]); \
    return emulated_load(left);                                         \
  }
BY_HALVES(add_epi16)
BY_HALVES(madd_epi16)
BY_HALVES(maddubs_epi16)
BY_HALVES(shuffle_epi8)

EMULATED __m512i emulated_expand(__m512i source, uint64_t mask, __m512i a) {
  LANES_OF(uint8_t, bytes, a);
  LANES_OF(uint8_t, result, source);
  for (int i = 0, next = 0; i < 64; i++) result[i] = mask >> i & 1 ? bytes[next++] : result[i];
  return emulated_load(result);
}

#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_max_ps emulated_max
#define _mm512_cvtph_ps emulated_cvtph
#define _mm512_cvtepi8_epi32 emulated_widen_bytes
#define _mm512_cvtepi8_epi16 emulated_widen_to_shorts
#define _mm512_loadu_si512 emulated_load
#define _mm512_set1_epi32 emulated_set1
#define _mm512_set1_epi8(value) emulated_set1((int32_t)(0x01010101u * (uint8_t)(value)))
#define _mm512_castsi256_si512(a) emulated_insert(emulated_set1(-1), a, 0)
#define _mm512_inserti64x4 emulated_insert
#define _mm512_dpbusd_epi32 emulated_dpbusd
#define _mm512_dpwssd_epi32 emulated_dpwssd
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd_256
#define _mm256_dpwssd_avx_epi32 emulated_dpwssd_256
#define _mm512_add_epi16 emulated_add_epi16
#define _mm512_madd_epi16 emulated_madd_epi16
#define _mm512_maddubs_epi16 emulated_maddubs_epi16
#define _mm512_shuffle_epi8 emulated_shuffle_epi8
#define _mm512_broadcast_i32x4 emulated_repeat
#define _mm512_mask_expand_epi8 emulated_expand
#define SETTLE(vector) (void)0
#define WITH_AVX_VNNI

/* Only the one-stream kernels prefetch with no locality, so this count tells a test whether they ran. */
__attribute__((weak, visibility("default"))) size_t one_stream_prefetches;
#define LOCALITY(address, writing, locality, ...) locality
#define __builtin_prefetch(...) (void)(LOCALITY(__VA_ARGS__, 3, 3, 3) || ++one_stream_prefetches)
