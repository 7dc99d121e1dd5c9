/* Join: each row of x, followed by that of `more`. */
#include <string.h>

#include "operators/operator.h"

enum { X, MORE, LIVE };
static const Port inputs[] = {{"x", FLOAT_TENSOR}, {"more", FLOAT_TENSOR}, {"live", INT32_TENSOR}};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

typedef struct {
  size_t widths[2];
  const float *halves[2];
  float *y;
} Job;

static void join_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  float *y = job->y + first * (job->widths[0] + job->widths[1]);
  for (size_t row = first; row < end; row++)
    for (size_t i = 0; i < 2; y += job->widths[i++]) memmove(y, job->halves[i] + row * job->widths[i], job->widths[i] * sizeof(float));
}

static void plan(Call *call, const void *settings) {
  (void)settings;
  const Tensor x = shaped_input(call, X), more = shaped_input(call, MORE);
  require(call, more.rows == x.rows, "input more has %zu rows, not %zu", more.rows, x.rows);
  const Job job = {{x.width, more.width}, {x.data, more.data}, output_like(call, 0, &x, x.width + more.width)};
  add_stage(call, (Stage){.tasks = live_rows(call, LIVE, x.rows), .job = &job, .run = join_rows}, sizeof job);
}

const Operator join_operator = {"Join", inputs, outputs, COUNT(inputs), LIVE, 1, 0, NULL, plan, NULL};
