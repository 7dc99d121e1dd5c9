/* A linear layer's tasks: each is a band of prepared rows times a strip of panels. */
#pragma once

#include "generic/activation.h"
#include "generic/float_tiles.h"
#include "generic/strips.h"

enum { LEAST_FETCHING_ROWS = 24 };

/* The most rows that read one stream. More wait for a lone panel's products, not for memory. */
INLINE size_t lone_stream_rows(const Matrix *matrix) {
  const Layout layout = matrix->encoding->layout;
  if (!reads_one_stream(layout)) return 0;
  return code_bits(layout) == 8 && !is_sparse(layout) ? 4 : 1;
}

static size_t widest_strip(const Linear *job) {
  if (job->rows <= lone_stream_rows(&job->matrix) && (!job->gate.data || job->rows <= lone_stream_rows(&job->gate))) return 1;
  if (job->rows == 1) return ROW_PANELS;
  return job->rows <= FEW_ROWS && is_quantized(job->matrix.encoding->layout) ? FEW_ROWS_PANELS : TILE_PANELS;
}

/* A strip's panels lie far apart, and the next strip's follow each of them. A thread that takes strips in order so reads
 * several long streams, which memory serves faster than one. */
INLINE size_t panel_of(const Linear *job, size_t strip, size_t index) { return strip + index * job->split.strips; }

INLINE size_t panels_in(const Linear *job, size_t strip) {
  const size_t most = job->split.strip_panels; /* the last may be past the matrix's end */
  return most - (panel_of(job, strip, most - 1) * PANEL >= job->outputs);
}

INLINE size_t strip_sums(const Linear *job, size_t rows) {
  return panel_sums(divide_up(job->split.strip_panels, TILE_PANELS) * TILE_PANELS, rows);
}

static void warm_weights(const Linear *job, size_t task, size_t piece) {
  const float *const vectors[] = {job->norm.weight, job->norm.bias, job->column_scale, job->column_offset};
  for (size_t i = 0; i < 4 && !piece; i++)
    if (vectors[i]) prefetch_range((uintptr_t)vectors[i], job->inputs * sizeof(float));
  const Matrix *const matrices[] = {&job->gate, &job->matrix};
  const size_t strip = task % job->split.strips;
  for (size_t i = !job->gate.data; i < 2; i++)
    for (size_t p = 0; p < panels_in(job, strip); p++) {
      const Reader panel = open_panel(matrices[i], panel_of(job, strip, p), job->inputs);
      prefetch_range((uintptr_t)panel.at + piece * STREAM_AHEAD, STREAM_AHEAD);
    }
}

static void apply_row_scales(const uint8_t *scales, const Encoding *encoding, size_t rows, float *sums) {
  UNROLL for (int output = 0; output < PANEL; output += LANES) {
    const Floats factors = load_row_scales(scales, output, encoding) / widening_gain(encoding->layout);
    for (size_t at = output; at < rows * TILE_WIDTH + output; at += TILE_WIDTH) save(sums + at, load(sums + at) * factors);
  }
}

/* With fewer rows, or with floats, each strip's finishing fetches the next one's lines. */
INLINE bool fetches_while_multiplying(const Linear *job, Band band) {
  return FETCHES_WHILE_MULTIPLYING && band.rows >= LEAST_FETCHING_ROWS && is_quantized(job->matrix.encoding->layout);
}

static void multiply_strip(const Linear *job, const Matrix *matrix, const void *prepared, size_t strip, Band band, float *sums) {
  const Encoding *encoding = matrix->encoding;
  const size_t panels = panels_in(job, strip), depth = divide_up(job->inputs, BLOCK);
  Reader readers[ROW_PANELS];
  for (size_t p = 0; p < panels; p++) readers[p] = open_panel(matrix, panel_of(job, strip, p), job->inputs);
  const void *x = (const uint8_t *)prepared + band.first * row_input_bytes(job, matrix);
  if (!is_quantized(encoding->layout)) {
    multiply_floats(readers, panels, x, band.rows, job->inputs, sums, encoding->layout);
    return;
  }
  memset(sums, 0, strip_sums(job, band.rows) * sizeof(float));
  Strip work = {encoding, readers, panels, x, band.rows, depth, .stride = job->stride * sizeof(float)};
  for (size_t p = 0; p < panels && matrix == &job->matrix && fetches_while_multiplying(job, band); p++) {
    const size_t at = band.first * job->stride + panel_of(job, strip, p) * PANEL;
    work.columns[work.column_count++] = (uintptr_t)(job->y + at);
    if (job->residual) work.columns[work.column_count++] = (uintptr_t)(job->residual + at);
  }
  multiply_quantized(&work, sums);
  for (size_t p = 0; p < panels; p++) {
    if (readers[p].at != readers[p].end) *job->damaged = true;
    if (row_scale_bytes(encoding)) apply_row_scales(readers[p].end, encoding, band.rows, sums + panel_sums(p, band.rows));
  }
}

/* Bias, activation, gate and residual for one vector of outputs, of which `count` exist, in every row of a band. */
INLINE void finish_column(const Linear *job, Band band, size_t output, const size_t count, const float *sums,
                          const float *gates, const Activation activation, const float *const times) {
  const Floats bias = job->matrix.bias ? load_some(job->matrix.bias + output, count) : (Floats){0};
  const Floats gate_bias = job->gate.bias ? load_some(job->gate.bias + output, count) : (Floats){0};
  const float *const shifts = job->shifts + band.first, *const residual = job->residual;
  const size_t width = job->stride;
  const bool gated = job->gate.data, fetching = !fetches_while_multiplying(job, band);
  const float limit = job->limit;
  float *const y = job->y;
  for (size_t r = 0, at = band.first * width + output; r < band.rows; r++, at += width) {
    Floats v = load(sums + r * TILE_WIDTH) + shifts[r] + bias;
    v = gated ? activate_gated(activation, limit, load(gates + r * TILE_WIDTH) + shifts[r] + gate_bias, v)
              : activate_alone(activation, limit, v);
    if (times) v *= job->times_by_row ? splat(times[band.first + r]) : load_some(times + at, count);
    if (residual) v += load_some(residual + at, count);
    if (residual && fetching) prefetch((uintptr_t)(residual + at) + LINE); /* for the next strip */
    if (fetching) prefetch_to_write((uintptr_t)(y + at) + LINE);
    save_some(y + at, v, count);
  }
}

static void finish(const Linear *job, size_t strip, Band band, const float *sums, const float *gates) {
  for (size_t i = 0; i < panels_in(job, strip) * PANEL; i += LANES) {
    const size_t output = panel_of(job, strip, i / PANEL) * PANEL + i % PANEL;
    if (output >= job->outputs) return;
    const size_t at = panel_sums(i / PANEL, band.rows) + i % PANEL;
    const bool plain = output + LANES <= job->outputs && !job->times;
    if (plain && job->activation == IDENTITY) /* the commonest cases get loops of their own */
      finish_column(job, band, output, LANES, sums + at, gates + at, IDENTITY, NULL);
    else if (plain && job->activation == SILU)
      finish_column(job, band, output, LANES, sums + at, gates + at, SILU, NULL);
    else if (plain && job->activation == GELU)
      finish_column(job, band, output, LANES, sums + at, gates + at, GELU, NULL);
    else
      finish_column(job, band, output, job->outputs - output, sums + at, gates + at, job->activation, job->times);
  }
}

/* With few rows, the gate's tasks run together and then the matrix's: changing streams costs time. */
static void multiply(const Linear *job, size_t first, size_t end) {
  _Alignas(64) float sums[MOST_BAND_ROWS * TILE_WIDTH], gates[MOST_BAND_ROWS * ROW_PANELS * PANEL];
  const size_t strips = job->split.strips, each = strip_sums(job, job->split.band_rows);
  const size_t together = sizeof gates / sizeof(float) / each;
  for (; first < end; first += together) {
    const size_t last = smaller(first + together, end);
    for (size_t task = first; task < last && job->gate.data; task++)
      multiply_strip(job, &job->gate, gate_inputs(job), task % strips, band_of(job, task / strips), gates + (task - first) * each);
    for (size_t task = first; task < last; task++) {
      const Band band = band_of(job, task / strips);
      multiply_strip(job, &job->matrix, job->prepared, task % strips, band, sums);
      finish(job, task % strips, band, sums, gates + (task - first) * each);
    }
  }
}
