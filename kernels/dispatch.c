/* Choosing the instruction set, and what Python asks about this machine. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

/* The bits of Linux's own ABI, which older C libraries have no names for. */
static bool has_dot_products(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
static bool has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_dot_products(void) { return true; } /* since the M1 */

static bool has_i8mm(void) {
  int present = 0;
  return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &(size_t){sizeof present}, NULL, 0) && present;
}
#endif

enum { MOST_SETS = 5 };

#if defined(__x86_64__) && defined(WITH_AVX_VNNI)
#include <cpuid.h>

/* Clang before 19 has no name for it in __builtin_cpu_supports. */
static bool has_avx_vnni(void) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
}
#endif

#if defined(__x86_64__)
typedef struct {
  bool avx2, avx512, vnni, vbmi2; /* each with what our kernels take for granted beside it */
} Features;

#ifdef _WIN32
#include <cpuid.h>

/* With zig's runtime, __builtin_cpu_supports can report nothing on a processor that has everything. */
static Features find_features(void) {
  unsigned a, b, c, d, basic, saved;
  if (!__get_cpuid(1, &a, &b, &basic, &d) || !(basic & bit_OSXSAVE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return (Features){0};
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* the registers that the system keeps for each thread */
  const bool avx2 = (saved & 0x06) == 0x06 && (basic & bit_FMA) && (b & bit_AVX2) && (b & bit_BMI2);
  const bool avx512 = avx2 && (saved & 0xE0) == 0xE0 && (b & bit_AVX512BW) && (b & bit_AVX512VL);
  return (Features){avx2, avx512, c & bit_AVX512VNNI, c & bit_AVX512VBMI2};
}
#else
static Features find_features(void) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return (Features){avx2, avx512, __builtin_cpu_supports("avx512vnni"), __builtin_cpu_supports("avx512vbmi2")};
}
#endif
#endif

/* Best first. */
static size_t list_usable(const Kernels *usable[MOST_SETS]) {
  size_t count = 0;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const Features has = find_features();
  if (has.avx512 && has.vnni) usable[count++] = has.vbmi2 ? &avx512_vbmi2_kernels : &avx512_kernels;
  if (has.avx512) usable[count++] = &avx512bw_kernels;
#ifdef WITH_AVX_VNNI
  if (has.avx2 && has_avx_vnni()) usable[count++] = &avx_vnni_kernels;
#endif
  if (has.avx2) usable[count++] = &avx2_kernels;
#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
  if (has_dot_products() && has_i8mm()) usable[count++] = &neon_i8mm_kernels;
  if (has_dot_products()) usable[count++] = &neon_kernels;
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
