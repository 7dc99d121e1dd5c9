/* A linear layer: preparing each input row once, then one task's panels for all rows. */
#pragma once

#include "generic/activation.h"
#include "generic/norm.h"
#include "generic/tiles.h"

enum { BAND_ROWS = 132 }; /* rows whose sums are kept on the stack at once */

static void prepare(const Linear *job, size_t row) {
  const size_t width = job->inputs, blocks = divide_up(width, BLOCK);
  const Norm norm = job->norm;
  const float *x = job->x + row * width;
  const Moments moments = measure(&norm, x, width);
  Floats shift = {0};
  for (size_t block = 0; block < blocks; block++) {
    float values[BLOCK];
    UNROLL for (size_t i = 0; i < BLOCK; i += LANES) {
      const size_t at = block * BLOCK + i;
      Floats v = {0};
      if (at < width) {
        v = normalized(&norm, moments, x, at, width);
        if (job->column_offset) shift = multiply_add(v, load_some(job->column_offset + at, width - at), shift);
        if (job->column_scale) v *= load_some(job->column_scale + at, width - at);
      }
      save(values + i, v);
    }
    if (is_quantized(job->matrix.encoding))
      quantize_block(values, (InputBlock *)job->prepared + row * blocks + block, code_bits(job->matrix.encoding));
    else
      memcpy((float *)job->prepared + row * width + block * BLOCK, values,
             smaller(BLOCK, width - block * BLOCK) * sizeof(float));
  }
  job->shifts[row] = sum_lanes(shift);
}

/* sums[rows, TASK_WIDTH] for the task's panels. Past the last panel a tile repeats it, and those sums go unused. */
static void multiply_band(const Linear *job, const Matrix *matrix, size_t task, size_t first_row, size_t rows,
                          float *sums) {
  const Encoding encoding = matrix->encoding;
  const size_t last_panel = (job->outputs - 1) / PANEL, bytes = panel_bytes(encoding, job->inputs);
  const size_t blocks = divide_up(job->inputs, BLOCK), width = rows == 1 ? ROW_PANELS : TILE_PANELS;
  const size_t row_bytes = is_quantized(encoding) ? blocks * sizeof(InputBlock) : job->inputs * sizeof(float);
  const size_t tiles = divide_up(rows, is_quantized(encoding) ? TILE_ROWS : FLOAT_ROWS);

  for (size_t done = 0; done < ROW_PANELS && task * ROW_PANELS + done <= last_panel; done += width) {
    const size_t panel = task * ROW_PANELS + done;
    Tile tile = {.inputs = job->inputs, .ahead = (uintptr_t)matrix->data + (panel + width) * bytes};
    for (size_t p = 0; p < width; p++) tile.panels[p] = matrix->data + smaller(panel + p, last_panel) * bytes;
    /* The tiles of these panels share the work of fetching the next ones. */
    const uintptr_t fetched = tile.ahead + width * bytes;
    const size_t lines = divide_up(width * bytes, LINE * blocks * tiles), height = divide_up(rows, tiles);
    for (size_t row = 0; row < rows; row += height) {
      tile.x = (const uint8_t *)job->prepared + (first_row + row) * row_bytes;
      tile.sums = sums + row * TASK_WIDTH + done * PANEL;
      tile.lines = tile.ahead < fetched ? lines : 0;
      if (rows == 1)
        run_single_row(&tile, encoding);
      else
        run_tile(&tile, smaller(height, rows - row), encoding);
      tile.ahead += tile.lines * LINE * blocks;
    }
  }
}

INLINE Floats with_bias(const Matrix *matrix, const float *sums, float shift, size_t output, size_t count) {
  const Floats v = load(sums) + shift;
  return matrix->bias ? v + load_some(matrix->bias + output, count) : v;
}

static void multiply(const Linear *job, size_t task) {
  _Alignas(64) float sums[BAND_ROWS][TASK_WIDTH], gates[BAND_ROWS][TASK_WIDTH];
  const size_t first = task * TASK_WIDTH, width = smaller(TASK_WIDTH, job->outputs - first);
  for (size_t band = 0; band < job->rows; band += BAND_ROWS) {
    const size_t rows = smaller(BAND_ROWS, job->rows - band);
    if (job->gate.data) multiply_band(job, &job->gate, task, band, rows, gates[0]);
    multiply_band(job, &job->matrix, task, band, rows, sums[0]);
    for (size_t r = 0; r < rows; r++)
      for (size_t i = 0; i < width; i += LANES) {
        const size_t at = (band + r) * job->outputs + first + i;
        const float shift = job->shifts[band + r];
        Floats v = with_bias(&job->matrix, &sums[r][i], shift, first + i, width - i);
        if (job->gate.data)
          v *= activate(job->activation, with_bias(&job->gate, &gates[r][i], shift, first + i, width - i));
        else
          v = activate(job->activation, v);
        if (job->residual) v += load_some(job->residual + at, width - i);
        save_some(job->y + at, v, width - i);
      }
  }
}
