/* Choosing the instruction set, and what Python asks about this machine. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels.h"
#include "processor.h"

enum { MOST_SETS = 5 };

/* Best first. */
static size_t list_usable(const Kernels *usable[MOST_SETS]) {
  size_t count = 0;
  identify_processor();
#if defined(__x86_64__)
  if (has_trait(HAS_AVX512_VNNI)) usable[count++] = has_trait(HAS_AVX512_VBMI2) ? &avx512_vbmi2_kernels : &avx512_kernels;
  if (has_trait(HAS_AVX512)) usable[count++] = &avx512bw_kernels;
#ifdef WITH_AVX_VNNI
  if (has_trait(HAS_AVX_VNNI)) usable[count++] = &avx_vnni_kernels;
#endif
  if (has_trait(HAS_AVX2)) usable[count++] = &avx2_kernels;
#elif defined(__aarch64__)
  if (has_trait(HAS_I8MM)) usable[count++] = &neon_i8mm_kernels;
  if (has_trait(HAS_DOT_PRODUCTS)) usable[count++] = &neon_kernels;
#endif
  usable[count++] = &portable_kernels;
  return count;
}

const Kernels *choose_kernels(void) {
  const Kernels *usable[MOST_SETS];
  const size_t count = list_usable(usable);
  const char *wanted = getenv("STILLSHAPE_ISA");
  for (size_t i = 0; i < count; i++)
    if (!wanted || !*wanted || !strcmp(wanted, usable[i]->name)) return usable[i];
  return NULL;
}

EXPORT const char *stillshape_usable_kernel(size_t index) {
  const Kernels *usable[MOST_SETS];
  return index < list_usable(usable) ? usable[index]->name : NULL;
}

const Kernels *fastest_kernels(void) {
  const Kernels *usable[MOST_SETS];
  list_usable(usable);
  return usable[0];
}

static double now(void) {
  struct timespec time;
  timespec_get(&time, TIME_UTC);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Reads the data round and round for so many seconds, and returns how many bytes that came to. */
EXPORT size_t stillshape_read_memory(const uint8_t *data, size_t bytes, size_t streams, bool prefetching, double seconds) {
  const Kernels *kernels = fastest_kernels();
  const size_t piece = smaller(bytes, 2 << 20), pieces = bytes / piece;
  size_t done = 0;
  for (const double end = now() + seconds; now() < end; done++)
    kernels->read_memory(data + done % pieces * piece, piece, streams, prefetching);
  return done * piece;
}
