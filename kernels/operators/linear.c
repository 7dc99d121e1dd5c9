/* Linear: a norm, a packed matrix, a bias, an activation, a gate and a residual, for x of any rank. */
#include <stdlib.h>

#include "operators/operator.h"

enum { X, WEIGHTS, LIVE, BIAS, RESIDUAL, NORM_WEIGHT, NORM_BIAS, COLUMN_SCALE, COLUMN_OFFSET, GATE, GATE_BIAS };
static const Port inputs[] = {
    {"x", FLOAT_TENSOR},         {"weights", UINT8_TENSOR},      {"live", INT32_TENSOR},
    {"bias", FLOAT_TENSOR},      {"residual", FLOAT_TENSOR},     {"norm_weight", FLOAT_TENSOR},
    {"norm_bias", FLOAT_TENSOR}, {"column_scale", FLOAT_TENSOR}, {"column_offset", FLOAT_TENSOR},
    {"gate", UINT8_TENSOR},      {"gate_bias", FLOAT_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

enum { PREPARED_TOGETHER = 4 }; /* fewer rows are not worth waking another thread */

typedef struct {
  size_t inputs, outputs;
  Encoding encoding, gate_encoding;
  Norm norm;
  Activation activation;
} Settings;

typedef struct {
  const Kernels *kernels;
  Linear linear;
} Job;

static void configure(Call *call, void *memory) {
  static const char *const activations[] = {
      [IDENTITY] = "none", [GELU] = "gelu",   [GELU_TANH] = "gelu_tanh", [QUICK_GELU] = "quick_gelu",
      [RELU] = "relu",     [RELU2] = "relu2", [SILU] = "silu",
  };
  Settings *settings = memory;
  settings->inputs = size_attribute(call, "inputs", 1, -1);
  settings->outputs = size_attribute(call, "outputs", 1, -1);
  settings->encoding = encoding_attribute(call, "encoding", -1);
  const Encoding gate = settings->gate_encoding = encoding_attribute(call, "gate_encoding", (int)settings->encoding);
  require(call, is_quantized(gate) == is_quantized(settings->encoding) && code_bits(gate) == code_bits(settings->encoding),
          "the gate must have as many bits as the weights");
  settings->norm = norm_attributes(call);
  settings->activation = (Activation)choice_attribute(call, "activation", activations, COUNT(activations), IDENTITY);
}

static void prepare_rows(void *memory, size_t task) {
  const Job *job = memory;
  for (size_t row = task * PREPARED_TOGETHER; row < smaller(job->linear.rows, (task + 1) * PREPARED_TOGETHER); row++)
    job->kernels->prepare(&job->linear, row);
}

static void multiply_panels(void *memory, size_t task) {
  const Job *job = memory;
  job->kernels->multiply(&job->linear, task);
}

static void compute(Call *call, const void *memory) {
  const Settings *settings = memory;
  const size_t depth = settings->inputs, width = settings->outputs;
  const Tensor x = shaped_input(call, X);
  require(call, x.width == depth, "input x is %zu wide, not %zu", x.width, depth);
  Job job = {call->kernels, {.inputs = depth, .outputs = width, .x = x.data, .activation = settings->activation}};
  Linear *linear = &job.linear;
  linear->rows = live_rows(call, LIVE, x.rows);
  linear->matrix = matrix_input(call, WEIGHTS, settings->encoding, width, depth);
  linear->matrix.bias = sized_input(call, BIAS, width);
  linear->gate = matrix_input(call, GATE, settings->gate_encoding, width, depth);
  linear->gate.bias = sized_input(call, GATE_BIAS, width);
  linear->residual = sized_input(call, RESIDUAL, x.rows * width);
  linear->norm = norm_inputs(call, settings->norm, NORM_WEIGHT, depth);
  linear->column_scale = sized_input(call, COLUMN_SCALE, depth);
  linear->column_offset = sized_input(call, COLUMN_OFFSET, depth);
  linear->y = output_like(call, 0, &x, width);
  if (call->fault || !linear->rows) return;

  const size_t row_bytes =
      is_quantized(settings->encoding) ? divide_up(depth, BLOCK) * sizeof(InputBlock) : depth * sizeof(float);
  linear->shifts = malloc(linear->rows * (sizeof(float) + row_bytes));
  if (!require(call, linear->shifts, "out of memory")) return;
  linear->prepared = linear->shifts + linear->rows;
  atomic_bool damaged = false;
  linear->damaged = &damaged;
  parallel_for(call, divide_up(linear->rows, PREPARED_TOGETHER), prepare_rows, &job);
  if (!call->fault) parallel_for(call, divide_up(width, call->kernels->task_panels * PANEL), multiply_panels, &job);
  require(call, !damaged, "a sparse matrix is damaged: its offsets and masks disagree");
  free(linear->shifts);
}

const Operator linear_operator = {"Linear", inputs, outputs, COUNT(inputs), LIVE, 1, sizeof(Settings), configure, compute};
