/* The AVX-512 kernels again, for processors that can spread a sparse line in one instruction. */
#define WITH_VBMI2
#include "isa/avx512.c"
