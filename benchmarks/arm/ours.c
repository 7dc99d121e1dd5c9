/* One product of zeros, between two marks: ours ENCODING ROWS. No branch of these kernels depends on a value. */
#include <stdlib.h>

#include "kernels.h"

/* The set's table is left unused, so that only the loops below are compiled. */
#define neon_kernels static unused_kernels
#define neon_i8mm_kernels static unused_kernels
#include SET

static _Alignas(64) uint8_t weights[OUTPUTS * INPUTS * 2], inputs[MOST_BAND_ROWS * INPUTS * 2];
static _Alignas(64) float sums[MOST_BAND_ROWS * OUTPUTS];

__attribute__((noinline)) void mark(void) { __asm__ volatile("" ::: "memory"); }

int main(int count, char **arguments) {
  const Matrix matrix = {weights, sizeof weights, find_encoding(arguments[count - 2])};
  const size_t rows = (size_t)atoi(arguments[count - 1]), together = rows == 1 ? ROW_PANELS : TILE_PANELS;
  void (*const multiply_layout)(const Strip *, float *) = matrix.encoding->layout == INT8       ? multiply_INT8
                                                          : matrix.encoding->layout == INT4     ? multiply_INT4
                                                          : matrix.encoding->layout == MINIMA_4 ? multiply_MINIMA_4
                                                                                                : NULL;
  Reader readers[OUTPUTS / PANEL];
  for (size_t p = 0; p < OUTPUTS / PANEL; p++) readers[p] = open_panel(&matrix, p, INPUTS);
  mark();
  for (size_t p = 0; p < OUTPUTS / PANEL; p += together)
    multiply_layout(&(Strip){matrix.encoding, readers + p, together, (const InputBlock *)inputs, rows, INPUTS / BLOCK}, sums);
  mark();
  return sums[0] != 0;
}
