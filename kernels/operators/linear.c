/* Linear: a norm, a packed matrix, a bias, an activation, a gate, a factor and a residual, for x of any rank.
 *
 * With `heads`, x and y are so many equal parts, and each part of x goes through its own rows of the matrix.
 * With `live_panels` above 0, only the outputs in that many of the listed `panels` are computed, and the others are not written. */
#include <stdio.h>

#include "operators/operator.h"

enum {
  X, WEIGHTS, LIVE, BIAS, RESIDUAL, NORM_WEIGHT, NORM_BIAS, COLUMN_SCALE, COLUMN_OFFSET, GATE, GATE_BIAS, TIMES, COLUMN_ORDER,
  PANELS, LIVE_PANELS
};
static const Port inputs[] = {
    {"x", FLOAT_TENSOR},         {"weights", UINT8_TENSOR},      {"live", INT32_TENSOR},
    {"bias", FLOAT_TENSOR},      {"residual", FLOAT_TENSOR},     {"norm_weight", FLOAT_TENSOR},
    {"norm_bias", FLOAT_TENSOR}, {"column_scale", FLOAT_TENSOR}, {"column_offset", FLOAT_TENSOR},
    {"gate", UINT8_TENSOR},      {"gate_bias", FLOAT_TENSOR},    {"times", FLOAT_TENSOR},
    {"column_order", FLOAT_TENSOR}, {"panels", INT32_TENSOR},    {"live_panels", INT32_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

enum { FEW_ROWS = 2 }; /* so few are prepared by each thread for itself, which is quicker than waiting */

/* The weights may be several matrices, one above the other, each with an encoding of its own. Part N after the first has
 * the attributes "encoding.N" and "start.N", which is its first output. */
enum { MOST_PARTS = 4 };

typedef struct {
  size_t inputs, outputs, heads, part_count, starts[MOST_PARTS + 1];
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
  Part *parts;
  const int32_t *panels; /* each task's, or NULL */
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
  settings->heads = size_attribute(call, "heads", 1, 1);
  const bool may_split = settings->part_count == 1 && !is_sparse(settings->encodings[0]->layout);
  require(call, settings->heads == 1 || (may_split && settings->outputs % (settings->heads * PANEL) == 0),
          "each head must have whole panels of one dense matrix");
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

static void multiply_listed(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  const Linear linear = prepared_in(job, job->parts, scratch);
  for (size_t band = 0; band < linear.split.bands; band++)
    for (size_t i = first; i < end; i++) {
      const size_t task = band * linear.split.strips + (size_t)job->panels[i];
      if (i + 1 < end && job->panels[i + 1] != job->panels[i] + 1) job->kernels->warm_weights(&linear, (size_t)job->panels[i + 1], 0);
      job->kernels->multiply(&linear, task, task + 1);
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

static Linear part_of(const Settings *settings, Linear whole, size_t index) {
  const size_t start = settings->starts[index];
  for (size_t i = 0; i < index; i++) whole.matrix.data += part_bytes(settings, i);
  whole.outputs = settings->starts[index + 1] - start;
  whole.matrix.encoding = settings->encodings[index];
  whole.matrix.bias = from(whole.matrix.bias, start);
  whole.residual = from(whole.residual, start);
  whole.times = from(whole.times, whole.times_by_row ? 0 : start);
  whole.y += start;
  return whole;
}

static Linear head_of(const Settings *settings, Linear whole, size_t index) {
  whole.outputs = settings->outputs / settings->heads;
  whole.matrix.bytes /= settings->heads;
  whole.matrix.data += index * whole.matrix.bytes;
  whole.x += index * whole.inputs;
  whole.y += index * whole.outputs;
  return whole;
}

/* How many panels are listed, or 0 for all. */
static size_t list_panels(Call *call, const Settings *settings, Job *job) {
  const size_t panels = divide_up(settings->outputs, PANEL);
  job->panels = sized_input(call, PANELS, panels);
  const size_t count = job->panels ? live_rows(call, LIVE_PANELS, panels) : 0;
  require(call, !count || job->part_count == 1, "a matrix in parts cannot have its panels listed");
  for (size_t i = 0; i < count && !call->fault; i++)
    require(call, job->panels[i] > (i ? job->panels[i - 1] : -1) && (size_t)job->panels[i] < panels, "input panels must rise, below %zu", panels);
  return count;
}

static void add_stages(Call *call, const Settings *settings, Linear whole) {
  const size_t heads = settings->heads;
  Job job = {.kernels = call->kernels, .part_count = heads * settings->part_count};
  const size_t listed = list_panels(call, settings, &job);
  uint32_t *picked = heads > 1 ? call_memory(call, whole.rows * sizeof *picked) : NULL;
  if (!(job.parts = call_memory(call, job.part_count * sizeof(Part)))) return;
  for (size_t row = 0; picked && row < whole.rows; row++) picked[row] = (uint32_t)(row * heads);
  whole.picked = picked;
  size_t tasks = 0, bytes = 0;
  for (size_t i = 0; i < job.part_count; i++) {
    Linear part = heads > 1 ? head_of(settings, whole, i) : part_of(settings, whole, i);
    part.split = stillshape_split_linear(part.rows, part.outputs, listed ? 1 : call->kernels->widest_strip(&part), divide_up(call->threads, heads));
    job.parts[i] = (Part){part, tasks, tasks + part.split.strips * part.split.bands, bytes};
    tasks = job.parts[i].end_task;
    bytes += part.rows * (sizeof(float) + prepared_bytes(&part));
  }
  job.each_prepares = whole.rows <= FEW_ROWS && bytes <= OWN_BYTES;
  if (!job.each_prepares) add_stage(call, (Stage){.tasks = whole.rows, .shared_bytes = bytes, .job = &job, .run = prepare_rows}, sizeof job);
  const Stage multiplying = {listed ? listed : tasks, 0, &job, listed ? multiply_listed : multiply_panels, job.each_prepares ? prepare_all : NULL, warm};
  add_stage(call, multiplying, sizeof job);
}

static void plan(Call *call, const void *memory) {
  const Settings *settings = memory;
  const size_t depth = settings->inputs, width = settings->outputs;
  const Tensor x = rows_input(call, X); /* none, for an expert that no token is routed to */
  require(call, x.width == settings->heads * depth, "input x is %zu wide, not %zu", x.width, settings->heads * depth);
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
  require(call, settings->heads == 1 || !(linear.matrix.bias || linear.gate.data || linear.residual || linear.times),
          "heads can have no bias, gate, factor or residual");
  linear.damaged = &call->plan->damaged;
  if (linear.rows && !call->fault) add_stages(call, settings, linear);
}

const Operator linear_operator = {"Linear", inputs, outputs, COUNT(inputs), LIVE, 1, sizeof(Settings), configure, plan, NULL};
