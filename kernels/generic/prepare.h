/* Normalizing, scaling and quantizing a linear layer's input, once for all its outputs. */
#pragma once

#include "generic/norm.h"
#include "generic/strips.h"

enum { ROWS_AHEAD = 3 };

/* The piece of a row from `at` on, of which `count` values exist and the rest become zeros. Returns its shift, by lane. */
INLINE Floats prepare_piece(const Linear *job, Moments moments, const float *x, size_t at, const size_t count,
                            float *restrict values, Floats shift) {
  const Norm norm = job->norm;
  const float *const offsets = job->column_offset, *const scales = job->column_scale;
  if (count < PIECE)
    UNROLL for (size_t i = 0; i < PIECE; i += LANES) save(values + i, (Floats){0});
  for (size_t i = 0; i < count; i += LANES) {
    const size_t left = count == PIECE ? LANES : count - i;
    Floats v = normalized(&norm, moments, x, at + i, left);
    if (offsets) shift = multiply_add(v, load_some(offsets + at + i, left), shift);
    save(values + i, scales ? v * load_some(scales + at + i, left) : v);
  }
  return shift;
}

/* The same for a matrix whose columns are in an order of their own. A damaged order gives wrong numbers, and no more. */
static Floats prepare_reordered(const Linear *job, Moments moments, const float *x, size_t at, size_t count, float *values,
                                Floats shift) {
  float inputs[PIECE], weights[PIECE], biases[PIECE];
  for (size_t i = 0; i < count; i++) {
    const float place = job->column_order[at + i];
    const size_t from = place > 0 && place < (float)job->inputs ? smaller((size_t)place, job->inputs - 1) : 0;
    inputs[i] = x[from];
    if (job->norm.weight) weights[i] = job->norm.weight[from];
    if (job->norm.bias) biases[i] = job->norm.bias[from];
  }
  const Linear piece = {
      .norm = {job->norm.kind, job->norm.epsilon, job->norm.weight ? weights : NULL, job->norm.bias ? biases : NULL},
      .column_scale = job->column_scale ? job->column_scale + at : NULL,
      .column_offset = job->column_offset ? job->column_offset + at : NULL,
  };
  return prepare_piece(&piece, moments, inputs, 0, count, values, shift);
}

INLINE const float *input_row(const Linear *job, size_t row) { return job->x + (job->picked ? job->picked[row] : row) * job->inputs; }

/* Puts `count` values of a row, from `at` on, among the prepared inputs for weights of this layout. */
static void save_piece(const Linear *job, Layout layout, void *prepared, size_t row, size_t at, size_t count, const float *values) {
  if (!is_quantized(layout)) {
    memcpy((float *)prepared + row * job->inputs + at, values, count * sizeof(float));
    return;
  }
  const Band band = band_of(job, row / job->split.band_rows);
  const size_t before = band.first * divide_up(job->inputs, BLOCK) + at / BLOCK * band.rows + (row - band.first);
  InputBlock *blocks = input_at(prepared, before, layout);
  for (size_t i = 0; i < PIECE_BLOCKS && row + ROWS_AHEAD < band.first + band.rows; i++)
    prefetch_to_write((uintptr_t)blocks + (i * band.rows + ROWS_AHEAD) * input_bytes(layout));
#ifdef PAIRED_TILES
  if (pairs_rows(band.rows) && row - band.first < band.rows / 2 * 2) {
    quantize_in_pair(values, divide_up(count, BLOCK), blocks, row - band.first, band.rows, layout);
    return;
  }
#endif
  quantize_blocks(values, divide_up(count, BLOCK), blocks, band.rows, layout);
}

static void prepare(const Linear *job, size_t row) {
  const size_t width = job->inputs;
  const float *x = input_row(job, row), *next = row + 1 < job->rows ? input_row(job, row + 1) : NULL;
  const Moments moments = measure(&job->norm, x, width);
  Floats shift = {0};
  for (size_t at = 0; at < width; at += PIECE) {
    _Alignas(64) float values[PIECE];
    const size_t count = smaller(PIECE, width - at);
    if (next) prefetch_range((uintptr_t)(next + at), count * sizeof(float));
    shift = job->column_order ? prepare_reordered(job, moments, x, at, count, values, shift)
            : count == PIECE  ? prepare_piece(job, moments, x, at, PIECE, values, shift)
                              : prepare_piece(job, moments, x, at, count, values, shift);
    save_piece(job, job->matrix.encoding->layout, job->prepared, row, at, count, values);
    if (gate_has_own_inputs(job)) save_piece(job, job->gate.encoding->layout, gate_inputs(job), row, at, count, values);
  }
  job->shifts[row] = sum_lanes(shift);
}
