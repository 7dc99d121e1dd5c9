#include "processor.h"

atomic_uint processor_traits;

#if defined(__x86_64__)
#include <cpuid.h>

/* The compilers' own __builtin_cpu_supports and __builtin_cpu_is are stubs in zig's runtime, which the Windows wheel has. */
typedef struct {
  unsigned a, b, c, d;
} Registers;

/* Zeros for a leaf that the processor lacks. */
static Registers cpuid(unsigned leaf, unsigned subleaf) {
  Registers found = {0};
  __get_cpuid_count(leaf, subleaf, &found.a, &found.b, &found.c, &found.d);
  return found;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static unsigned find_traits(void) {
  enum { YMM_STATE = 0x06, ZMM_STATE = 0xE0, AVX_VNNI_BIT = 1 << 4, ZEN_5_FAMILY = 0x1A };
  const Registers basic = cpuid(1, 0), more = cpuid(7, 0);
  unsigned traits = 0, saved, high;
  if (!(basic.c & bit_OSXSAVE)) return traits;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0)); /* the registers that the system keeps for each thread */
  if (!has_all(saved, YMM_STATE) || !has_all(basic.c, bit_FMA | bit_F16C) || !has_all(more.b, bit_AVX2 | bit_BMI | bit_BMI2)) return traits;
  traits |= HAS_AVX2;
  if (more.a >= 1 && cpuid(7, 1).a & AVX_VNNI_BIT) traits |= HAS_AVX_VNNI;
  if (has_all(saved, ZMM_STATE) && has_all(more.b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL)) {
    traits |= HAS_AVX512;
    if (more.c & bit_AVX512VNNI) traits |= HAS_AVX512_VNNI | (more.c & bit_AVX512VBMI2 ? HAS_AVX512_VBMI2 : 0);
  }
  const unsigned family = (basic.a >> 8 & 0xF) + (basic.a >> 20 & 0xFF);
  if (cpuid(0, 0).b == signature_AMD_ebx) traits |= IS_AMD | (family >= ZEN_5_FAMILY ? IS_ZEN_5_OR_LATER : 0);
  return traits;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

/* The bits of Linux's own ABI, which older C libraries have no names for. */
static unsigned find_traits(void) {
  if (!(getauxval(AT_HWCAP) >> 20 & 1)) return 0;
  return HAS_DOT_PRODUCTS | (getauxval(AT_HWCAP2) >> 13 & 1 ? HAS_I8MM : 0);
}
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

/* Dot products came with the M1. */
static unsigned find_traits(void) {
  int present = 0;
  const bool i8mm = !sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &(size_t){sizeof present}, NULL, 0) && present;
  return HAS_DOT_PRODUCTS | (i8mm ? HAS_I8MM : 0);
}
#else
static unsigned find_traits(void) { return 0; }
#endif

void identify_processor(void) {
  if (!has_trait(KNOWN_PROCESSOR)) processor_traits = KNOWN_PROCESSOR | find_traits();
}
