/* Embedding: rows of a packed matrix, so that a tied head's matrix serves as the table too. */
#include <math.h>
#include <string.h>

#include "operators/operator.h"

enum { IDS, WEIGHTS, LIVE, RESIDUAL, COLUMN_SCALE, COLUMN_OFFSET };
static const Port inputs[] = {
    {"ids", INT32_TENSOR},      {"weights", UINT8_TENSOR},      {"live", INT32_TENSOR},
    {"residual", FLOAT_TENSOR}, {"column_scale", FLOAT_TENSOR}, {"column_offset", FLOAT_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

typedef struct {
  size_t entries, width;
  Encoding encoding;
  float scale;
} Settings;

typedef struct {
  size_t width;
  float scale;
  Matrix table;
  const int32_t *ids;
  const float *residual, *column_scale, *column_offset;
  float *y;
} Job;

static void configure(Call *call, void *memory) {
  Settings *settings = memory;
  settings->entries = size_attribute(call, "entries", 1, -1);
  settings->width = size_attribute(call, "width", 1, -1);
  settings->encoding = encoding_attribute(call, "encoding", -1);
  settings->scale = float_attribute(call, "scale", 1);
  require(call, !is_sparse(settings->encoding), "a table cannot be sparse");
}

static float read_half(const uint8_t *from) {
  const int exponent = from[1] >> 2 & 31, fraction = (from[1] & 3) << 8 | from[0];
  const float size = exponent == 31 ? NAN
                     : exponent     ? (float)(fraction + 1024) * (float)(1 << exponent) * 0x1p-25f
                                    : (float)fraction * 0x1p-24f;
  return from[1] & 128 ? -size : size;
}

/* `width` bits from `lowest` on, of one weight's byte in a line. */
static int read_bits(const uint8_t *codes, size_t line, size_t lowest, size_t width) {
  return codes[line * 64] >> lowest & ((1 << width) - 1);
}

/* With its offset. */
static int read_code(const uint8_t *codes, size_t group, Encoding encoding) {
  if (encoding == COMPACT_INT6) {
    const size_t line = group / 4 * 3;
    if (group % 4 < 3) return read_bits(codes, line + group % 4, 0, 6);
    return read_bits(codes, line, 6, 2) | read_bits(codes, line + 1, 6, 2) << 2 | read_bits(codes, line + 2, 6, 2) << 4;
  }
  if (encoding == COMPACT_INT5) {
    if (group < 5) return read_bits(codes, group, 0, 5);
    const size_t line = 2 * (group - 5);
    const int top = group < 7 ? read_bits(codes, line + 1, 6, 2) : read_bits(codes, 1, 5, 1) | read_bits(codes, 3, 5, 1) << 1;
    return read_bits(codes, line, 5, 3) | top << 3;
  }
  if (code_bits(encoding) == 8) return read_bits(codes, group, 0, 8);
  const size_t extra = (size_t)code_bits(encoding) - 4, at = group * extra;
  return read_bits(codes, group / 2, group % 2 * 4, 4) | (extra ? read_bits(codes, 4 + at / 8, at % 8, extra) << 4 : 0);
}

static void decode_row(const Matrix *table, size_t entry, size_t width, float *y) {
  const Encoding encoding = table->encoding;
  const uint8_t *panel = table->data + entry / PANEL * panel_bytes(encoding, width);
  const size_t lane = entry % PANEL;
  const uint8_t *row_scales = panel + panel_bytes(encoding, width) - row_scale_bytes(encoding);
  const float unit = is_compact(encoding) ? read_half(row_scales + lane * 2) * ROW_SCALE_UNIT : 0;
  float scale = 0, zero_point = 0;
  for (size_t k = 0; k < width; k++) {
    if (encoding == FLOAT32) {
      memcpy(y + k, panel + (k * PANEL + lane) * 4, 4);
    } else if (encoding == FLOAT16) {
      y[k] = read_half(panel + (k * PANEL + lane) * 2);
    } else {
      const uint8_t *block = panel + k / BLOCK * block_bytes(encoding);
      if (k % BLOCK == 0) scale = is_compact(encoding) ? (float)(int8_t)block[lane] * unit : read_half(block + lane * 2);
      if (k % BLOCK == 0 && has_zero_points(encoding)) zero_point = read_half(block + codes_end(encoding) + lane * 2);
      const int code = read_code(block + codes_start(encoding) + lane * 4 + k % 4, k % BLOCK / 4, encoding);
      y[k] = ((float)(code - (1 << (code_bits(encoding) - 1))) - zero_point) * scale;
    }
  }
}

static void look_up(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  for (size_t row = first; row < end; row++) {
    float *y = job->y + row * job->width;
    decode_row(&job->table, (size_t)job->ids[row], job->width, y);
    for (size_t k = 0; k < job->width; k++) {
      if (job->column_scale) y[k] *= job->column_scale[k];
      if (job->column_offset) y[k] += job->column_offset[k];
      y[k] *= job->scale;
      if (job->residual) y[k] += job->residual[row * job->width + k];
    }
  }
}

static void plan(Call *call, const void *memory) {
  const Settings *settings = memory;
  const Tensor ids = shaped_input(call, IDS);
  require(call, ids.rank == 1, "input ids must have rank 1");
  const size_t rows = live_rows(call, LIVE, ids.width), width = settings->width;
  Job job = {.width = width, .scale = settings->scale, .ids = ids.data};
  job.table = matrix_input(call, WEIGHTS, settings->encoding, settings->entries, width);
  job.residual = sized_input(call, RESIDUAL, ids.width * width);
  job.column_scale = sized_input(call, COLUMN_SCALE, width);
  job.column_offset = sized_input(call, COLUMN_OFFSET, width);
  job.y = matrix_output(call, ids.width, width);
  for (size_t row = 0; row < rows && !call->fault; row++)
    require(call, job.ids[row] >= 0 && (size_t)job.ids[row] < settings->entries, "id %d is outside the table of %zu",
            job.ids[row], settings->entries);
  add_stage(call, (Stage){.tasks = rows, .job = &job, .run = look_up}, sizeof job);
}

const Operator embedding_operator = {"Embedding", inputs,           outputs,   COUNT(inputs), LIVE,
                                     1,           sizeof(Settings), configure, plan, NULL};
