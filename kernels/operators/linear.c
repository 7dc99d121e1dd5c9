/* Linear: a norm, a packed matrix, a bias, an activation, a gate, a factor and a residual, for x of any rank. */
#include "operators/operator.h"

enum {
  X, WEIGHTS, LIVE, BIAS, RESIDUAL, NORM_WEIGHT, NORM_BIAS, COLUMN_SCALE, COLUMN_OFFSET, GATE, GATE_BIAS, TIMES, COLUMN_ORDER
};
static const Port inputs[] = {
    {"x", FLOAT_TENSOR},         {"weights", UINT8_TENSOR},      {"live", INT32_TENSOR},
    {"bias", FLOAT_TENSOR},      {"residual", FLOAT_TENSOR},     {"norm_weight", FLOAT_TENSOR},
    {"norm_bias", FLOAT_TENSOR}, {"column_scale", FLOAT_TENSOR}, {"column_offset", FLOAT_TENSOR},
    {"gate", UINT8_TENSOR},      {"gate_bias", FLOAT_TENSOR},    {"times", FLOAT_TENSOR},
    {"column_order", FLOAT_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

enum { FEW_ROWS = 2 }; /* so few are prepared by each thread for itself, which is quicker than waiting */

typedef struct {
  size_t inputs, outputs;
  Encoding encoding, gate_encoding;
  Norm norm;
  Activation activation;
  float limit;
  size_t times_width;
} Settings;

typedef struct {
  const Kernels *kernels;
  Linear linear;
  bool each_prepares;
} Job;

static void configure(Call *call, void *memory) {
  Settings *settings = memory;
  settings->inputs = size_attribute(call, "inputs", 1, -1);
  settings->outputs = size_attribute(call, "outputs", 1, -1);
  settings->encoding = encoding_attribute(call, "encoding", -1);
  settings->gate_encoding = gate_encoding_attribute(call, settings->encoding);
  settings->norm = norm_attributes(call);
  settings->activation = activation_attribute(call);
  settings->limit = float_attribute(call, "limit", 0);
  settings->times_width = size_attribute(call, "times_width", 1, (int64_t)settings->outputs);
  require(call, settings->times_width == 1 || settings->times_width == settings->outputs, "times_width must be 1 or outputs");
}

static Linear prepared_in(const Job *job, Scratch scratch) {
  Linear linear = job->linear;
  linear.shifts = job->each_prepares ? scratch.own : scratch.shared;
  linear.prepared = linear.shifts + linear.rows;
  return linear;
}

static void prepare_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  const Linear linear = prepared_in(job, scratch);
  for (size_t row = first; row < end; row++) job->kernels->prepare(&linear, row);
}

static void prepare_all(const void *job, Scratch scratch) { prepare_rows(job, 0, ((const Job *)job)->linear.rows, scratch); }

static void multiply_panels(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  const Linear linear = prepared_in(job, scratch);
  job->kernels->multiply(&linear, first, end);
}

static void warm(const void *memory, size_t task, size_t piece) {
  const Job *job = memory;
  job->kernels->warm_weights(&job->linear, task, piece);
}

static void plan(Call *call, const void *memory) {
  const Settings *settings = memory;
  const size_t depth = settings->inputs, width = settings->outputs;
  const Tensor x = rows_input(call, X); /* none, for an expert that no token is routed to */
  require(call, x.width == depth, "input x is %zu wide, not %zu", x.width, depth);
  Job job = {call->kernels, {.inputs = depth, .outputs = width, .x = x.data, .activation = settings->activation}, false};
  Linear *linear = &job.linear;
  linear->rows = live_rows(call, LIVE, x.rows);
  linear->matrix = matrix_input(call, WEIGHTS, settings->encoding, width, depth);
  linear->matrix.bias = sized_input(call, BIAS, width);
  linear->gate = matrix_input(call, GATE, settings->gate_encoding, width, depth);
  linear->gate.bias = sized_input(call, GATE_BIAS, width);
  linear->residual = sized_input(call, RESIDUAL, x.rows * width);
  linear->times = sized_input(call, TIMES, x.rows * settings->times_width);
  linear->times_width = settings->times_width;
  linear->limit = settings->limit;
  linear->norm = norm_inputs(call, settings->norm, NORM_WEIGHT, depth);
  linear->column_scale = sized_input(call, COLUMN_SCALE, depth);
  linear->column_offset = sized_input(call, COLUMN_OFFSET, depth);
  linear->column_order = sized_input(call, COLUMN_ORDER, depth);
  linear->y = output_like(call, 0, &x, width);
  linear->damaged = &call->plan->damaged;
  if (!linear->rows) return;
  linear->split = stillshape_split_linear(linear->rows, width, call->kernels->widest_strip(linear), call->threads);

  const size_t bytes = linear->rows * (sizeof(float) + prepared_bytes(linear));
  job.each_prepares = linear->rows <= FEW_ROWS && bytes <= OWN_BYTES;
  if (!job.each_prepares)
    add_stage(call, (Stage){.tasks = linear->rows, .shared_bytes = bytes, .job = &job, .run = prepare_rows}, sizeof job);
  const size_t tasks = linear->split.strips * linear->split.bands;
  add_stage(call, (Stage){tasks, 0, &job, multiply_panels, job.each_prepares ? prepare_all : NULL, warm}, sizeof job);
}

const Operator linear_operator = {"Linear", inputs, outputs, COUNT(inputs), LIVE, 1, sizeof(Settings), configure, plan, NULL};
