/* Linear: a norm, a packed matrix, a bias, an activation, a gate, a factor and a residual, for x of any rank. */
#include <stdio.h>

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

/* The weights may be several matrices, one above the other, each with an encoding of its own. Part N after the first has
 * the attributes "encoding.N" and "start.N", which is its first output. */
enum { MOST_PARTS = 4 };

typedef struct {
  size_t inputs, outputs, part_count, starts[MOST_PARTS + 1];
  const Encoding *encodings[MOST_PARTS], *gate_encoding;
  Norm norm;
  Activation activation;
  float limit;
  size_t times_width;
} Settings;

typedef struct {
  Linear linear;
  size_t first_task, end_task, scratch_at;
} Part;

typedef struct {
  const Kernels *kernels;
  bool each_prepares;
  size_t part_count;
  Part parts[MOST_PARTS]; /* a stage keeps only those in use */
} Job;

static void configure_parts(Call *call, Settings *settings) {
  const size_t count = size_attribute(call, "parts", 1, 1);
  settings->part_count = require(call, count <= MOST_PARTS, "a matrix has at most %d parts", MOST_PARTS) ? count : 1;
  settings->encodings[0] = encoding_attribute(call, "encoding", NULL);
  for (unsigned i = 1; i < settings->part_count; i++) {
    char name[24];
    snprintf(name, sizeof name, "encoding.%u", i);
    settings->encodings[i] = encoding_attribute(call, name, NULL);
    snprintf(name, sizeof name, "start.%u", i);
    settings->starts[i] = size_attribute(call, name, (int64_t)settings->starts[i - 1] + 1, -1);
    require(call, settings->starts[i] < settings->outputs, "attribute %s is past the outputs", name);
    require(call, !is_sparse(settings->encodings[i]->layout) && !is_sparse(settings->encodings[0]->layout),
            "a part of a matrix cannot be sparse");
  }
  settings->starts[settings->part_count] = settings->outputs;
}

static void configure(Call *call, void *memory) {
  Settings *settings = memory;
  settings->inputs = size_attribute(call, "inputs", 1, -1);
  settings->outputs = size_attribute(call, "outputs", 1, -1);
  configure_parts(call, settings);
  settings->gate_encoding = encoding_attribute(call, "gate_encoding", settings->encodings[0]);
  settings->norm = norm_attributes(call);
  settings->activation = activation_attribute(call);
  settings->limit = float_attribute(call, "limit", 0);
  settings->times_width = size_attribute(call, "times_width", 1, (int64_t)settings->outputs);
  require(call, settings->times_width == 1 || settings->times_width == settings->outputs, "times_width must be 1 or outputs");
}

static Linear prepared_in(const Job *job, const Part *part, Scratch scratch) {
  Linear linear = part->linear;
  linear.shifts = (float *)((uint8_t *)(job->each_prepares ? scratch.own : scratch.shared) + part->scratch_at);
  linear.prepared = linear.shifts + linear.rows;
  return linear;
}

static void prepare_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  for (const Part *part = job->parts; part < job->parts + job->part_count; part++) {
    const Linear linear = prepared_in(job, part, scratch);
    for (size_t row = first; row < end; row++) job->kernels->prepare(&linear, row);
  }
}

static void prepare_all(const void *job, Scratch scratch) { prepare_rows(job, 0, ((const Job *)job)->parts->linear.rows, scratch); }

static void multiply_panels(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  for (const Part *part = job->parts; first < end; part++) {
    if (first >= part->end_task) continue;
    const Linear linear = prepared_in(job, part, scratch);
    job->kernels->multiply(&linear, first - part->first_task, smaller(end, part->end_task) - part->first_task);
    first = part->end_task;
  }
}

static void warm(const void *memory, size_t task, size_t piece) {
  const Job *job = memory;
  const Part *part = job->parts;
  while (task >= part->end_task) part++;
  job->kernels->warm_weights(&part->linear, task - part->first_task, piece);
}

static size_t part_bytes(const Settings *settings, size_t index) {
  return divide_up(settings->starts[index + 1] - settings->starts[index], PANEL) * panel_bytes(settings->encodings[index], settings->inputs);
}

static Matrix weights_input(Call *call, const Settings *settings) {
  if (settings->part_count == 1) return matrix_input(call, WEIGHTS, settings->encodings[0], settings->outputs, settings->inputs);
  size_t bytes = 0;
  for (size_t i = 0; i < settings->part_count; i++) bytes += part_bytes(settings, i);
  return (Matrix){.data = sized_input(call, WEIGHTS, bytes), .bytes = bytes};
}

static const float *from(const float *values, size_t start) { return values ? values + start : NULL; }

static void add_stages(Call *call, const Settings *settings, Linear whole) {
  Job job = {.kernels = call->kernels, .part_count = settings->part_count};
  size_t tasks = 0, bytes = 0;
  for (size_t i = 0; i < job.part_count; whole.matrix.data += part_bytes(settings, i++)) {
    const size_t start = settings->starts[i];
    Linear part = whole;
    part.outputs = settings->starts[i + 1] - start;
    part.matrix.encoding = settings->encodings[i];
    part.matrix.bias = from(whole.matrix.bias, start);
    part.residual = from(whole.residual, start);
    part.times = from(whole.times, whole.times_by_row ? 0 : start);
    part.y += start;
    part.split = stillshape_split_linear(part.rows, part.outputs, call->kernels->widest_strip(&part), call->threads);
    job.parts[i] = (Part){part, tasks, tasks + part.split.strips * part.split.bands, bytes};
    tasks = job.parts[i].end_task;
    bytes += part.rows * (sizeof(float) + prepared_bytes(&part));
  }
  const size_t job_bytes = offsetof(Job, parts) + job.part_count * sizeof(Part);
  job.each_prepares = whole.rows <= FEW_ROWS && bytes <= OWN_BYTES;
  if (!job.each_prepares) add_stage(call, (Stage){.tasks = whole.rows, .shared_bytes = bytes, .job = &job, .run = prepare_rows}, job_bytes);
  add_stage(call, (Stage){tasks, 0, &job, multiply_panels, job.each_prepares ? prepare_all : NULL, warm}, job_bytes);
}

static void plan(Call *call, const void *memory) {
  const Settings *settings = memory;
  const size_t depth = settings->inputs, width = settings->outputs;
  const Tensor x = rows_input(call, X); /* none, for an expert that no token is routed to */
  require(call, x.width == depth, "input x is %zu wide, not %zu", x.width, depth);
  Linear linear = {.inputs = depth, .stride = width, .x = x.data, .activation = settings->activation, .limit = settings->limit};
  linear.rows = live_rows(call, LIVE, x.rows);
  linear.matrix = weights_input(call, settings);
  linear.matrix.bias = sized_input(call, BIAS, width);
  linear.gate = matrix_input(call, GATE, settings->gate_encoding, width, depth);
  linear.gate.bias = sized_input(call, GATE_BIAS, width);
  require(call, !linear.gate.data || settings->part_count == 1, "a matrix in parts cannot have a gate");
  linear.residual = sized_input(call, RESIDUAL, x.rows * width);
  linear.times = sized_input(call, TIMES, x.rows * settings->times_width);
  linear.times_by_row = settings->times_width == 1;
  linear.norm = norm_inputs(call, settings->norm, NORM_WEIGHT, depth);
  linear.column_scale = sized_input(call, COLUMN_SCALE, depth);
  linear.column_offset = sized_input(call, COLUMN_OFFSET, depth);
  linear.column_order = sized_input(call, COLUMN_ORDER, depth);
  linear.y = output_like(call, 0, &x, width);
  linear.damaged = &call->plan->damaged;
  if (linear.rows && !call->fault) add_stages(call, settings, linear);
}

const Operator linear_operator = {"Linear", inputs, outputs, COUNT(inputs), LIVE, 1, sizeof(Settings), configure, plan, NULL};
