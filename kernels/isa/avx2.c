/* AVX2 with FMA and F16C. */
#if defined(__x86_64__)

#define KERNELS avx2_kernels
#define NAME "avx2"

#include "isa/x86_256.h"
#include "isa/x86_without_vnni.h"

#include "generic/all.h"

#endif
