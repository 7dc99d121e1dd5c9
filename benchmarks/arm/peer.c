/* The same for the kernel of llama.cpp that KERNEL names: peer ROWS. */
#include <stdlib.h>

void KERNEL(int inputs, float *results, size_t stride, const void *weights, const void *rounded, int rows, int outputs);

static _Alignas(64) char weights[OUTPUTS * INPUTS * 2], inputs[64 * INPUTS * 2];
static _Alignas(64) float results[64 * OUTPUTS];

__attribute__((noinline)) void mark(void) { __asm__ volatile("" ::: "memory"); }

int main(int count, char **arguments) {
  const int rows = atoi(arguments[count - 1]);
  mark();
  KERNEL(INPUTS, results, OUTPUTS, weights, inputs, rows, OUTPUTS);
  mark();
  return results[0] != 0;
}
