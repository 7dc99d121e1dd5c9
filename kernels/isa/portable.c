/* Any little-endian processor: the compiler maps these vectors onto whatever it has. */
#define KERNELS portable_kernels
#define NAME "portable"
enum { LANES = 4, TILE_ROWS = 1, FLOAT_ROWS = 2, TILE_PANELS = 1, ROW_PANELS = 1, MANY_REGISTERS = 0 };

#include "generic/types.h"
#include "isa/plain_quantize.h"
#include "isa/plain_spreader.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "model files are little-endian");

typedef int16_t Pairs __attribute__((vector_size(4 * LANES)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats maximum(Floats a, Floats b) {
  const Ints first = a > b;
  return (Floats)((first & (Ints)a) | (~first & (Ints)b));
}

/* Unsigned, because the sums for positions that nobody sees may wrap. */
INLINE Ints multiply_add_pairs(Ints a, int32_t b, Ints sums) {
  return (Ints)((Words)sums + (Words)(((Ints)((Words)a << 16) >> 16) * (int16_t)b) + (Words)((a >> 16) * (b >> 16)));
}

INLINE Floats load_halves(const void *from) {
  Shorts bits;
  memcpy(&bits, from, sizeof bits);
  const Ints half = __builtin_convertvector(bits, Ints);
  const Ints size = half & 0x7FFF, subnormal = size < 0x400, special = size >= 0x7C00;
  const Ints normal = ((size << 13) + ((127 - 15) << 23)) | (special & 0x7F800000);
  const Ints tiny = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  return (Floats)((half & INT32_MIN) | (subnormal & tiny) | (~subnormal & normal));
}

INLINE Ints widen_bytes(const void *from) {
  const int8_t *bytes = from;
  return (Ints){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE Ints widen_pairs(const void *from) {
  int8_t bytes __attribute__((vector_size(2 * LANES)));
  memcpy(&bytes, from, sizeof bytes);
  return (Ints)__builtin_convertvector(bytes, Pairs);
}

INLINE Words repeat_sixteen(const void *from) {
  Words sixteen;
  memcpy(&sixteen, from, sizeof sixteen);
  return sixteen;
}

/* Not inlined: most processors have no such instruction, and the kernels would swell. */
static __attribute__((noinline)) Words shuffle_bytes(Words sixteen, Words picks) {
  uint8_t table[16], bytes[16];
  memcpy(table, &sixteen, sizeof table);
  memcpy(bytes, &picks, sizeof bytes);
  for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
  return repeat_sixteen(bytes);
}

INLINE void spread(Spreader *spreader, const int pair, uint8_t *to, const int bits) {
  memset(to, zero_byte(bits), 128);
  for (int line = 0; line < 2; line++) {
    uint64_t mask;
    memcpy(&mask, spreader->masks + 16 * pair + 8 * line, sizeof mask);
    for (; mask; mask &= mask - 1) to[64 * line + __builtin_ctzll(mask)] ^= *spreader->kept++;
  }
}

/* Each lane's 4 bytes times 4 codes. One product fits in 16 bits: 255 * 127 < 2^15. */
INLINE Ints dot_four(Words weights, const int8_t *codes) {
  Ints dot = {0};
  for (int i = 0; i < 2; i++) {
    const uint32_t two = (uint16_t)codes[i] | (uint32_t)(uint16_t)codes[i + 2] << 16;
    const Words products = (Words)((Pairs)(weights >> 8 * i & 0x00FF00FF) * (Pairs)((Words){0} + two));
    dot += ((Ints)(products << 16) >> 16) + ((Ints)products >> 16);
  }
  return dot;
}

INLINE Ints dot_start(int32_t correction, Layout layout) {
  (void)layout;
  return (Ints){0} + correction;
}

INLINE Ints dot_step(Ints dot, Words first, Words second, const int8_t *codes, Layout layout) {
  (void)layout;
  return dot + dot_four(first, codes) + dot_four(second, codes + 4);
}

INLINE Ints dot_lanes(Ints dot, Words weights, Words inputs) {
  for (int i = 0; i < 4; i++) dot += (Ints)(weights >> 8 * i & 0xFF) * ((Ints)(inputs << (24 - 8 * i)) >> 24);
  return dot;
}

INLINE Ints dot_finish(Ints dot, Layout layout) {
  (void)layout;
  return dot;
}

#include "generic/all.h"
