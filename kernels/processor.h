/* What this processor can run, and whose it is. */
#pragma once

#include <stdatomic.h>

#include "basics.h"

/* Each instruction set comes with what our kernels take for granted beside it. */
typedef enum {
  KNOWN_PROCESSOR = 1 << 0,
  HAS_AVX2 = 1 << 1,
  HAS_AVX_VNNI = 1 << 2,
  HAS_AVX512 = 1 << 3,
  HAS_AVX512_VNNI = 1 << 4,
  HAS_AVX512_VBMI2 = 1 << 5,
  HAS_DOT_PRODUCTS = 1 << 6,
  HAS_I8MM = 1 << 7,
  IS_AMD = 1 << 8,
  IS_ZEN_5_OR_LATER = 1 << 9
} ProcessorTrait;

extern atomic_uint processor_traits;

/* It asks the processor once: under a hypervisor that takes microseconds. */
void identify_processor(void);

/* After identify_processor. */
INLINE bool has_trait(ProcessorTrait trait) { return atomic_load_explicit(&processor_traits, memory_order_relaxed) & trait; }
