/* A linear layer: preparing each input row once, then one task's panels for all rows. */
#pragma once

#include "generic/activation.h"
#include "generic/norm.h"
#include "generic/sparse_row.h"

enum {
  BAND_ROWS = 132,     /* rows whose sums are kept on the stack at once */
  CHUNK_BLOCKS = 32,   /* blocks of a panel that stay in the first-level cache while all rows pass */
  WIDENING_ROWS = 16,  /* from here on, splitting 4-bit codes once beats splitting them in every tile */
};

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

/* A task's panels lie far apart, and the next task's follow each of them. A thread that takes tasks in order so reads
 * several long streams, which memory serves faster than one. */
INLINE size_t panel_of(const Linear *job, size_t task, size_t index) {
  return task + index * divide_up(job->outputs, TASK_WIDTH);
}

static void warm_weights(const Linear *job, size_t task, size_t piece) {
  const float *const vectors[] = {job->norm.weight, job->norm.bias, job->column_scale, job->column_offset};
  for (size_t i = 0; i < 4 && !piece; i++)
    if (vectors[i]) prefetch_range((uintptr_t)vectors[i], job->inputs * sizeof(float));
  const Matrix *const matrices[] = {&job->gate, &job->matrix};
  for (size_t i = !job->gate.data; i < 2; i++)
    for (size_t p = 0; p < ROW_PANELS && panel_of(job, task, p) * PANEL < job->outputs; p++) {
      const Reader panel = open_panel(matrices[i], panel_of(job, task, p), job->inputs);
      prefetch_range((uintptr_t)panel.at + piece * STREAM_AHEAD, STREAM_AHEAD);
    }
}

INLINE TileKind tile_kind(Encoding encoding, size_t rows) {
  switch (encoding) {
    case FLOAT32: return FLOATS;
    case FLOAT16: return HALVES;
    case INT4: case SPARSE_INT4: return rows < WIDENING_ROWS ? NIBBLES : BYTES_OF_4_BITS;
    case INT5: case INT6: return BYTES_OF_6_BITS;
    default: return BYTES;
  }
}

/* Adds the products of one row and ROW_PANELS panels to sums[TASK_WIDTH]. */
INLINE void multiply_row(const Linear *job, Encoding encoding, Reader *readers, size_t row, float *sums) {
  const size_t depth = is_quantized(encoding) ? divide_up(job->inputs, BLOCK) : job->inputs;
  const void *x = (const uint8_t *)job->prepared + row * depth * (is_quantized(encoding) ? sizeof(InputBlock) : sizeof(float));
  if (is_sparse(encoding)) {
    run_sparse_row(readers, x, depth, sums, encoding);
    return;
  }
  Tile tile = {.x = x, .depth = depth, .row_stride = depth, .sums = sums};
  for (size_t p = 0; p < ROW_PANELS; readers[p].at = readers[p].end, p++) tile.panels[p] = readers[p].at;
  run_single_row(&tile, encoding);
}

/* Adds the products of `rows` rows and TILE_PANELS panels to sums[rows, TASK_WIDTH]. */
static void multiply_panels(const Linear *job, const Matrix *matrix, Reader *readers, size_t first_row, size_t rows,
                            float *sums) {
  _Alignas(64) uint8_t buffer[TILE_PANELS * CHUNK_BLOCKS * (SCALE_BYTES + PANEL * BLOCK)];
  const Encoding encoding = matrix->encoding;
  const TileKind kind = tile_kind(encoding, rows);
  const bool quantized = is_quantized(encoding), widen = kind >= BYTES_OF_4_BITS, direct = !widen && !is_sparse(encoding);
  const size_t depth = quantized ? divide_up(job->inputs, BLOCK) : job->inputs;
  const size_t unit = quantized ? sizeof(InputBlock) : sizeof(float);
  const size_t height = divide_up(rows, divide_up(rows, quantized ? TILE_ROWS : FLOAT_ROWS));
  const size_t chunk = quantized ? divide_up(depth, divide_up(depth, CHUNK_BLOCKS)) : depth;

  for (size_t start = 0; start < depth; start += chunk) {
    Tile tile = {.depth = smaller(chunk, depth - start), .row_stride = depth, .sums = sums};
    size_t consumed = 0;
    for (size_t p = 0; p < TILE_PANELS; p++) {
      const uint8_t *from = readers[p].at;
      if (direct) {
        tile.panels[p] = from;
        readers[p].at += panel_bytes(encoding, quantized ? tile.depth * BLOCK : depth);
      } else {
        uint8_t *unpacked = buffer + p * chunk * block_bytes(INT8);
        unpack(readers + p, encoding, widen, tile.depth, unpacked);
        tile.panels[p] = unpacked;
      }
      consumed = (size_t)(readers[p].at - from);
    }
    const uint8_t *x = (const uint8_t *)job->prepared + (first_row * depth + start) * unit;
    /* The tiles share the work of fetching what follows this chunk. */
    const size_t lines = divide_up(consumed, LINE * tile.depth * divide_up(rows, height));
    for (size_t row = 0, fetched = 0; row < rows; row += height, fetched += lines * LINE * tile.depth) {
      for (size_t p = 0; p < TILE_PANELS; p++) tile.ahead[p] = (uintptr_t)readers[p].at + fetched;
      tile.lines = fetched < consumed ? lines : 0;
      tile.x = x + row * depth * unit;
      tile.sums = sums + row * TASK_WIDTH;
      run_tile(&tile, smaller(height, rows - row), kind);
    }
  }
}

/* sums[rows, TASK_WIDTH] for the task's panels. Past the last panel a tile repeats the first, and those sums go unused. */
static void multiply_band(const Linear *job, const Matrix *matrix, size_t task, size_t first_row, size_t rows,
                          float *sums) {
  const size_t panels = divide_up(job->outputs, PANEL), together = rows == 1 ? ROW_PANELS : TILE_PANELS;
  memset(sums, 0, rows * TASK_WIDTH * sizeof(float));
  for (size_t done = 0; done < ROW_PANELS && panel_of(job, task, done) < panels; done += together) {
    Reader readers[ROW_PANELS];
    for (size_t p = 0; p < together; p++) {
      const size_t panel = panel_of(job, task, done + p);
      readers[p] = open_panel(matrix, panel < panels ? panel : task, job->inputs);
    }
    if (rows == 1)
      multiply_row(job, matrix->encoding, readers, first_row, sums);
    else
      multiply_panels(job, matrix, readers, first_row, rows, sums + done * PANEL);
    for (size_t p = 0; p < together; p++)
      if (readers[p].at != readers[p].end) *job->damaged = true;
  }
}

INLINE Floats with_bias(const Matrix *matrix, const float *sums, float shift, size_t output, size_t count) {
  const Floats v = load(sums) + shift;
  return matrix->bias ? v + load_some(matrix->bias + output, count) : v;
}

/* Bias, activation, gate and residual for the sums of `rows` rows of a task. */
INLINE void finish(const Linear *job, size_t task, size_t first_row, size_t rows, const float *sums, const float *gates) {
  for (size_t i = 0; i < TASK_WIDTH; i += LANES) {
    const size_t output = panel_of(job, task, i / PANEL) * PANEL + i % PANEL, left = job->outputs - output;
    for (size_t r = 0; r < rows && output < job->outputs; r++) {
      const size_t at = (first_row + r) * job->outputs + output;
      const float shift = job->shifts[first_row + r];
      Floats v = with_bias(&job->matrix, sums + r * TASK_WIDTH + i, shift, output, left);
      if (job->gate.data)
        v *= activate(job->activation, with_bias(&job->gate, gates + r * TASK_WIDTH + i, shift, output, left));
      else
        v = activate(job->activation, v);
      if (job->residual) v += load_some(job->residual + at, left);
      save_some(job->y + at, v, left);
    }
  }
}

/* With few rows, the gate's tasks run together and then the matrix's: changing streams costs time. */
static void multiply(const Linear *shared_job, size_t first, size_t end) {
  _Alignas(64) float sums[BAND_ROWS][TASK_WIDTH], gates[BAND_ROWS][TASK_WIDTH];
  const Linear copy = *shared_job, *job = &copy; /* a copy cannot alias the output, so its fields stay in registers */
  const size_t together = larger(BAND_ROWS / job->rows, 1);
  for (; first < end; first += together)
    for (size_t band = 0, count = smaller(together, end - first); band < job->rows; band += BAND_ROWS) {
      const size_t rows = smaller(BAND_ROWS, job->rows - band);
      for (size_t i = 0; i < count && job->gate.data; i++)
        multiply_band(shared_job, &shared_job->gate, first + i, band, rows, gates[i * rows]);
      for (size_t i = 0; i < count; i++) {
        multiply_band(shared_job, &shared_job->matrix, first + i, band, rows, sums[0]);
        finish(job, first + i, band, rows, sums[0], gates[i * rows]);
      }
    }
}
