/* AVX-512 without VNNI, as in Skylake servers. */
#if defined(__x86_64__)

#define KERNELS avx512bw_kernels
#define NAME "avx512bw"
enum { TILE_ROWS = 2 };

#include "isa/x86_512.h"
#include "isa/x86_without_vnni.h"

#include "generic/all.h"

#endif
