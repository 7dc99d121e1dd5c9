/* Pick: the rows that need logits. */
#include <string.h>

#include "operators/operator.h"

enum { X, ROWS, LIVE };
static const Port inputs[] = {{"x", FLOAT_TENSOR}, {"rows", INT32_TENSOR}, {"live", INT32_TENSOR}};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

typedef struct {
  size_t width;
  const int32_t *rows;
  const float *x;
  float *y;
} Job;

static void copy_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  for (size_t i = first; i < end; i++)
    memmove(job->y + i * job->width, job->x + (size_t)job->rows[i] * job->width, job->width * sizeof(float));
}

static void plan(Call *call, const void *settings) {
  (void)settings;
  const Tensor x = shaped_input(call, X), chosen = shaped_input(call, ROWS);
  require(call, chosen.rank == 1, "input rows must have rank 1");
  const size_t count = live_rows(call, LIVE, chosen.width);
  const Job job = {x.width, chosen.data, x.data, matrix_output(call, chosen.width, x.width)};
  for (size_t i = 0; i < count && !call->fault; i++)
    require(call, job.rows[i] >= 0 && (size_t)job.rows[i] < x.rows, "row %d is outside the %zu rows", job.rows[i], x.rows);
  add_stage(call, (Stage){.tasks = count, .job = &job, .run = copy_rows}, sizeof job);
}

const Operator pick_operator = {"Pick", inputs, outputs, COUNT(inputs), LIVE, 1, 0, NULL, plan, NULL};
