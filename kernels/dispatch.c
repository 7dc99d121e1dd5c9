/* Choosing the instruction set, and the few functions that Python calls directly. */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

enum { MOST_SETS = 3 };

/* Best first. */
static size_t list_usable(const Kernels *usable[MOST_SETS]) {
  size_t count = 0;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    usable[count++] = __builtin_cpu_supports("avx512vbmi2") ? &avx512_vbmi2_kernels : &avx512_kernels;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2"))
    usable[count++] = &avx2_kernels;
#elif defined(__aarch64__) && defined(__APPLE__)
  usable[count++] = &neon_kernels;
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable[count++] = &neon_kernels;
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

EXPORT uint32_t stillshape_read_memory(const uint8_t *data, size_t bytes, size_t streams) {
  const Kernels *usable[MOST_SETS];
  list_usable(usable);
  return usable[0]->read_memory(data, bytes, streams);
}
