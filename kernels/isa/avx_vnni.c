/* AVX-VNNI: the VNNI instructions for processors that have no AVX-512. */
#if defined(__x86_64__) && defined(WITH_AVX_VNNI)

#define KERNELS avx_vnni_kernels
#define NAME "avx_vnni"
#define DOT_BYTES _mm256_dpbusd_avx_epi32
#define DOT_SHORTS _mm256_dpwssd_avx_epi32

#include "isa/x86_256.h"
#include "isa/x86_with_vnni.h"

#include "generic/all.h"

#endif
