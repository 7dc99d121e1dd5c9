/* What Python calls while it converts a model. Each function works on the calling thread alone. */
#include <stdlib.h>
#include <string.h>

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

/* Some bits of one group's codes, and where they go in a block's lines. */
typedef struct {
  uint8_t group, first_bit, width, line, place;
} Field;

/* codes[rows, blocks, block_codes], each plus `offset`, to lines[panels, blocks, lines, PANEL, 4]. The fields are in the
 * order of their lines. Four neighbouring codes move as one word. */
EXPORT void stillshape_pack_lines(const int8_t *codes, size_t rows, size_t blocks, size_t block_codes, int offset, const Field *fields,
                                  size_t field_count, uint8_t *lines) {
  const size_t line_count = fields[field_count - 1].line + 1u, groups = block_codes / 4;
  for (size_t first = 0; first < rows; first += PANEL)
    for (size_t block = 0; block < blocks; block++, lines += line_count * LINE) {
      uint32_t words[BLOCK / 4][PANEL] = {0}, packed[8][PANEL] = {0};
      for (size_t row = 0; row < smaller(PANEL, rows - first); row++)
        for (size_t group = 0; group < groups; group++)
          memcpy(&words[group][row], codes + ((first + row) * blocks + block) * block_codes + 4 * group, 4);
      for (size_t i = 0; i < sizeof words; i++) ((uint8_t *)words)[i] += (uint8_t)offset;
      for (const Field *field = fields; field < fields + field_count; field++) {
        const Field own = *field;
        const uint32_t mask = 0x01010101u * ((1u << own.width) - 1);
        _Pragma("GCC unroll 1") for (size_t row = 0; row < PANEL; row++)
          packed[own.line][row] |= (words[own.group][row] >> own.first_bit & mask) << own.place;
      }
      memcpy(lines, packed, line_count * LINE);
    }
}

/* For reading other formats. Each row has `bytes` bytes, and they lie `stride` apart. Each `run` of them holds the next `run`
 * numbers in its lowest `width` bits, the next in the bits above, and so on. Each number gets a byte, from bit `place` on. */
EXPORT void stillshape_unpack_fields(const uint8_t *from, size_t rows, size_t stride, size_t bytes, size_t run, int width, int place,
                                     uint8_t *to) {
  typedef uint32_t Sixteen __attribute__((vector_size(16)));
  const uint32_t mask = 0x01010101u * ((1u << width) - 1);
  for (size_t row = 0; row < rows; row++)
    for (const uint8_t *at = from + row * stride, *const end = at + bytes; at < end; at += run)
      for (int shift = 0; shift < 8; shift += width, to += run) {
        size_t i = 0;
        for (Sixteen words; i + sizeof words <= run; i += sizeof words) {
          memcpy(&words, at + i, sizeof words);
          words = (words >> shift & mask) << place;
          memcpy(to + i, &words, sizeof words);
        }
        for (; i < run; i++) to[i] = (uint8_t)((at[i] >> shift & mask) << place);
      }
}

/* `encoding` is a name in the table, here and below. */
EXPORT void stillshape_search_scales(const float *weights, size_t rows, size_t blocks, const char *encoding, const double *peak_codes,
                                     size_t peak_count, const float *costs, size_t step_columns, float *scales) {
  const ScaleSearch search = {find_encoding(encoding), peak_codes, peak_count, costs};
  converting_kernels()->search_scales(weights, rows, blocks, step_columns, &search, scales);
}

EXPORT void stillshape_round_weights(const float *weights, size_t blocks, int bits, const float *scales, int8_t *codes) {
  converting_kernels()->round_weights(weights, blocks, bits, scales, codes);
}

EXPORT ptrdiff_t stillshape_pack_int8(const float *weights, size_t rows, size_t blocks, const double *peak_codes, size_t peak_count,
                                      const float *column_scale, uint8_t *panels) {
  const ScaleSearch search = {find_encoding("int8"), peak_codes, peak_count, NULL};
  return converting_kernels()->pack_int8(weights, rows, blocks, column_scale, &search, panels);
}

EXPORT void stillshape_round_to_table(const float *weights, size_t rows, size_t blocks, const char *encoding, const double *peak_codes,
                                      size_t peak_count, const float *costs, const float *row_scales, uint8_t *multipliers,
                                      int8_t *codes) {
  const ScaleSearch search = {find_encoding(encoding), peak_codes, peak_count, costs};
  converting_kernels()->round_to_table(weights, rows, blocks, &search, row_scales, multipliers, codes);
}

EXPORT void stillshape_sweep_columns(const float *weights, size_t columns, size_t outputs, const char *encoding, const double *peak_codes,
                                     size_t peak_count, const float *costs, size_t step_columns, const float *moves,
                                     const float *row_scales, float *errors, int8_t *codes, float *scales) {
  const Sweep sweep = {columns, outputs, step_columns, weights, moves, row_scales, errors, codes, scales};
  converting_kernels()->sweep_columns(&sweep, &(ScaleSearch){find_encoding(encoding), peak_codes, peak_count, costs});
}

/* y[rows, stride] = x times a dense quantized matrix, just as a running model computes it. False if there is no memory for that. */
EXPORT bool stillshape_multiply(const float *x, size_t rows, size_t inputs, size_t outputs, const uint8_t *weights,
                                const char *encoding, const float *column_scale, float *y, size_t stride) {
  const Kernels *kernels = converting_kernels();
  atomic_bool damaged = false;
  Linear job = {.rows = rows, .inputs = inputs, .outputs = outputs, .stride = stride, .x = x, .column_scale = column_scale, .y = y};
  job.matrix = (Matrix){.data = weights, .encoding = find_encoding(encoding)};
  job.damaged = &damaged;
  job.split = stillshape_split_linear(rows, outputs, kernels->widest_strip(&job), 1);
  if (!(job.shifts = malloc(rows * (sizeof(float) + prepared_bytes(&job))))) return false;
  job.prepared = job.shifts + rows;
  for (size_t row = 0; row < rows; row++) kernels->prepare(&job, row);
  kernels->multiply(&job, 0, job.split.strips * job.split.bands);
  free(job.shifts);
  return true;
}
