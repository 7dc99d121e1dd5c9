/* Norm: for the few norms whose result is more than one linear layer's input. It may be added to a residual, and then scaled. */
#include "operators/operator.h"

enum { X, WEIGHT, BIAS, LIVE, RESIDUAL, SCALE };
static const Port inputs[] = {
    {"x", FLOAT_TENSOR}, {"weight", FLOAT_TENSOR}, {"bias", FLOAT_TENSOR}, {"live", INT32_TENSOR}, {"residual", FLOAT_TENSOR},
    {"scale", FLOAT_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

static void configure(Call *call, void *settings) { *(Norm *)settings = norm_attributes(call); }

typedef struct {
  const Kernels *kernels;
  Norm norm;
  size_t width;
  const float *x, *residual, *scale;
  float *y;
} Job;

static void normalize_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  for (size_t at = first * job->width; at < end * job->width; at += job->width) {
    job->kernels->normalize(&job->norm, job->x + at, job->y + at, job->width);
    for (size_t k = at; job->residual && k < at + job->width; k++) job->y[k] += job->residual[k];
    for (size_t k = at; job->scale && k < at + job->width; k++) job->y[k] *= *job->scale;
  }
}

static void plan(Call *call, const void *settings) {
  const Tensor x = shaped_input(call, X);
  const Norm norm = norm_inputs(call, *(const Norm *)settings, WEIGHT, x.width);
  const size_t rows = live_rows(call, LIVE, x.rows);
  const float *residual = sized_input(call, RESIDUAL, x.rows * x.width);
  const Job job = {call->kernels, norm, x.width, x.data, residual, sized_input(call, SCALE, 1), output_like(call, 0, &x, x.width)};
  add_stage(call, (Stage){.tasks = rows, .job = &job, .run = normalize_rows}, sizeof job);
}

const Operator norm_operator = {"Norm", inputs, outputs, COUNT(inputs), BIAS, 1, sizeof(Norm), configure, plan, NULL};
