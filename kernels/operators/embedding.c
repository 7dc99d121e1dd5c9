/* Embedding: rows of a packed matrix, so that a tied head's matrix serves as the table too. */
#include "operators/operator.h"

enum { IDS, WEIGHTS, LIVE, RESIDUAL, COLUMN_SCALE, COLUMN_OFFSET };
static const Port inputs[] = {
    {"ids", INT32_TENSOR},      {"weights", UINT8_TENSOR},      {"live", INT32_TENSOR},
    {"residual", FLOAT_TENSOR}, {"column_scale", FLOAT_TENSOR}, {"column_offset", FLOAT_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

typedef struct {
  size_t entries, width;
  const Encoding *encoding;
  float scale;
} Settings;

typedef struct {
  const Kernels *kernels;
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
  settings->encoding = encoding_attribute(call, "encoding", NULL);
  settings->scale = float_attribute(call, "scale", 1);
  require(call, !is_sparse(settings->encoding->layout), "a table cannot be sparse");
}

static void look_up(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  for (size_t row = first; row < end; row++) {
    float *y = job->y + row * job->width;
    job->kernels->decode_row(&job->table, (size_t)job->ids[row], job->width, y);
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
  Job job = {.kernels = call->kernels, .width = width, .scale = settings->scale, .ids = ids.data};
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
