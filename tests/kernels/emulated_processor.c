/* In place of kernels/processor.c. The test says which processor this is, whatever it runs on, and may say so anew. */
#include <stdlib.h>
#include <string.h>

#include "processor.h"

atomic_uint processor_traits;

void identify_processor(void) {
  const char *name = getenv("STILLSHAPE_TEST_PROCESSOR");
  unsigned traits = HAS_AVX2 | HAS_AVX_VNNI | HAS_AVX512 | HAS_AVX512_VNNI;
  if (!getenv("STILLSHAPE_TEST_WITHOUT_VBMI2")) traits |= HAS_AVX512_VBMI2;
  if (name) traits |= IS_AMD | (strcmp(name, "Zen 5") ? 0 : IS_ZEN_5_OR_LATER);
  processor_traits = traits;
}
