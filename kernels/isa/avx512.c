/* AVX-512 with VNNI. */
#if defined(__x86_64__)

#ifdef WITH_VBMI2
#define KERNELS avx512_vbmi2_kernels
#else
#define KERNELS avx512_kernels
#endif
#define NAME "avx512"
#define DOT_BYTES _mm512_dpbusd_epi32
#define DOT_SHORTS _mm512_dpwssd_epi32
enum { TILE_ROWS = 3 };

#include "isa/x86_512.h"
#include "isa/x86_with_vnni.h"

#include "generic/all.h"

#endif
