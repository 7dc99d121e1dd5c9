/* What Python calls while it converts a model. Each function works on the calling thread alone. */
#include <stdlib.h>

#include "kernels.h"

/* A STILLSHAPE_ISA that cannot run is no reason to refuse a conversion. */
static const Kernels *converting_kernels(void) {
  const Kernels *chosen = choose_kernels();
  return chosen ? chosen : fastest_kernels();
}

/* Adds each column's squares, and its count of weights that are not zero, to sums[2, width]. Each row's squares, weighed
 * by their columns' input_squares, go into row_sums. The order of the sums is the same on every processor. */
EXPORT void stillshape_sum_squares(const float *restrict weights, size_t rows, size_t width, const float *restrict input_squares,
                                   float *restrict sums, float *restrict row_sums) {
  enum { CHAINS = 16 };
  for (size_t row = 0; row < rows; row++, weights += width) {
    for (size_t k = 0; k < width; k++) sums[k] += weights[k] * weights[k], sums[width + k] += weights[k] != 0 ? 1.0f : 0.0f;
    float chains[CHAINS] = {0}, total = 0;
    size_t k = 0;
    for (; k + CHAINS <= width; k += CHAINS)
      _Pragma("GCC unroll 1") for (size_t i = 0; i < CHAINS; i++) chains[i] += weights[k + i] * weights[k + i] * input_squares[k + i];
    for (; k < width; k++) total += weights[k] * weights[k] * input_squares[k];
    for (size_t i = 0; i < CHAINS; i++) total += chains[i];
    row_sums[row] = total;
  }
}

EXPORT void stillshape_search_scales(const float *weights, size_t rows, size_t blocks, int bits, const double *peak_codes,
                                     size_t peak_count, const float *costs, float *scales) {
  converting_kernels()->search_scales(weights, rows, blocks, &(ScaleSearch){bits, peak_codes, peak_count, costs}, scales);
}

EXPORT void stillshape_round_weights(const float *weights, size_t blocks, int bits, const float *scales, int8_t *codes) {
  converting_kernels()->round_weights(weights, blocks, bits, scales, codes);
}

EXPORT ptrdiff_t stillshape_pack_int8(const float *weights, size_t rows, size_t blocks, const double *peak_codes, size_t peak_count,
                                      const float *column_scale, uint8_t *panels) {
  return converting_kernels()->pack_int8(weights, rows, blocks, column_scale, &(ScaleSearch){8, peak_codes, peak_count, NULL}, panels);
}

EXPORT void stillshape_sweep_columns(const float *weights, size_t columns, size_t outputs, int bits, const double *peak_codes,
                                     size_t peak_count, const float *costs, const float *moves, const float *row_scales,
                                     float *errors, int8_t *codes, float *scales) {
  const Sweep sweep = {columns, outputs, weights, moves, row_scales, errors, codes, scales};
  converting_kernels()->sweep_columns(&sweep, &(ScaleSearch){bits, peak_codes, peak_count, costs});
}

/* y = x times a dense quantized matrix, just as a running model computes it. False if there is no memory for that. */
EXPORT bool stillshape_multiply(const float *x, size_t rows, size_t inputs, size_t outputs, const uint8_t *weights, int bits,
                                bool compact, const float *column_scale, float *y) {
  static const Encoding encodings[2][9] = {{[4] = INT4, INT5, INT6, [8] = INT8}, {[4] = COMPACT_INT4, COMPACT_INT5, COMPACT_INT6}};
  const Kernels *kernels = converting_kernels();
  atomic_bool damaged = false;
  Linear job = {.rows = rows, .inputs = inputs, .outputs = outputs, .x = x, .column_scale = column_scale, .y = y};
  job.matrix = (Matrix){.data = weights, .encoding = encodings[compact][bits]};
  job.damaged = &damaged;
  job.split = stillshape_split_linear(rows, outputs, kernels->widest_strip(&job), 1);
  if (!(job.shifts = malloc(rows * (sizeof(float) + prepared_bytes(&job))))) return false;
  job.prepared = job.shifts + rows;
  for (size_t row = 0; row < rows; row++) kernels->prepare(&job, row);
  kernels->multiply(&job, 0, job.split.strips * job.split.bands);
  free(job.shifts);
  return true;
}
