#include "operators/operator.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool require(Call *call, bool holds, const char *format, ...) {
  if (!holds && !call->fault) {
    char message[256];
    const int used = snprintf(message, sizeof message, "%s: ", call->definition->name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, sizeof message - (size_t)used, format, arguments);
    va_end(arguments);
    call->fault = ort.CreateStatus(INVALID_ARGUMENT, message);
  }
  return !call->fault;
}

static bool succeeded(Call *call, Status *status) {
  if (status && call->fault)
    ort.ReleaseStatus(status);
  else if (status)
    call->fault = status;
  return !call->fault;
}

static bool found(Status *status) {
  if (status) ort.ReleaseStatus(status);
  return !status;
}

typedef struct {
  char text[48];
} Name;

static Name prefixed(const Call *call, const char *name) {
  Name whole;
  snprintf(whole.text, sizeof whole.text, "%s%s", call->prefix, name);
  return whole;
}

size_t size_attribute(Call *call, const char *name, int64_t minimum, int64_t fallback) {
  int64_t value;
  if (!found(ort.KernelInfoGetAttribute_int64(call->info, prefixed(call, name).text, &value))) value = fallback;
  return require(call, minimum <= value && value <= MAX_SIZE, "attribute %s is missing or out of range", name)
             ? (size_t)value
             : 1;
}

float float_attribute(Call *call, const char *name, float fallback) {
  float value;
  if (!found(ort.KernelInfoGetAttribute_float(call->info, prefixed(call, name).text, &value))) value = fallback;
  require(call, isfinite(value) && value >= 0, "attribute %s is missing or out of range", name);
  return value;
}

int choice_attribute(Call *call, const char *name, const char *const *choices, size_t count, int fallback) {
  char text[32] = "";
  size_t size = sizeof text;
  if (!found(ort.KernelInfoGetAttribute_string(call->info, prefixed(call, name).text, text, &size)) && size == sizeof text && fallback >= 0)
    return fallback; /* absent; a value that is too long changes `size` */
  for (size_t i = 0; i < count; i++)
    if (!strcmp(text, choices[i])) return (int)i;
  require(call, false, "attribute %s is missing or has an unknown value", name);
  return 0;
}

Encoding encoding_attribute(Call *call, const char *name, int fallback) {
  static const char *const names[] = {
      [FLOAT32] = "float32", [FLOAT16] = "float16", [INT8] = "int8",               [INT6] = "int6",
      [INT5] = "int5",       [INT4] = "int4",       [SPARSE_INT8] = "sparse_int8", [SPARSE_INT4] = "sparse_int4",
  };
  return (Encoding)choice_attribute(call, name, names, COUNT(names), fallback);
}

Norm norm_attributes(Call *call) {
  static const char *const names[] = {[NO_NORM] = "none", [LAYER_NORM] = "layer", [RMS_NORM] = "rms"};
  const NormKind kind = (NormKind)choice_attribute(call, "norm", names, COUNT(names), NO_NORM);
  return (Norm){.kind = kind, .epsilon = float_attribute(call, "epsilon", kind == NO_NORM ? 0 : -1)};
}

static const Value *input_value(Call *call, size_t index) {
  size_t count = 0;
  const Value *value = NULL;
  const size_t wire = call->wires ? call->wires->inputs[index] : index;
  if (wire < call->written_count)
    require(call, (value = call->written[wire]), "input %s is read before it is written", call->definition->inputs[index].name);
  else if (!call->fault && succeeded(call, ort.KernelContext_GetInputCount(call->context, &count)) &&
           wire - call->written_count < count)
    succeeded(call, ort.KernelContext_GetInput(call->context, wire - call->written_count, &value));
  const bool optional = index >= call->definition->required_inputs;
  return require(call, value || optional, "input %s is missing", call->definition->inputs[index].name) ? value : NULL;
}

static void *data_of(Call *call, const Value *value, ElementType type) {
  void *data = NULL;
  succeeded(call, ort.GetTensorMutableData(value, &data));
  require(call, type == UINT8_TENSOR || (uintptr_t)data % 4 == 0, "a tensor is not aligned");
  return data;
}

Tensor shaped_input(Call *call, size_t index) {
  const Tensor harmless = {.rank = 1, .rows = 1, .width = 1};
  const Port *port = &call->definition->inputs[index];
  const Value *value = input_value(call, index);
  Tensor tensor = {.rows = 1};
  ShapeInfo *info;
  if (!value || !succeeded(call, ort.GetTensorTypeAndShape(value, &info))) return harmless;
  ElementType type = ANY_TENSOR;
  if (succeeded(call, ort.GetTensorElementType(info, &type)) &&
      require(call, type == port->type, "input %s has the wrong type", port->name) &&
      succeeded(call, ort.GetDimensionsCount(info, &tensor.rank)) &&
      require(call, tensor.rank >= 1 && tensor.rank <= MAX_RANK, "input %s has rank %zu", port->name, tensor.rank))
    succeeded(call, ort.GetDimensions(info, tensor.shape, tensor.rank));
  ort.ReleaseTensorTypeAndShapeInfo(info);
  for (size_t axis = 0; axis < tensor.rank && !call->fault; axis++) {
    const int64_t size = tensor.shape[axis];
    require(call, size >= 1 && size <= MAX_SIZE, "input %s has a dimension of %lld", port->name, (long long)size);
    if (axis) tensor.rows *= tensor.width;
    tensor.width = (size_t)size;
  }
  tensor.data = data_of(call, value, port->type);
  return call->fault ? harmless : tensor;
}

const void *sized_input(Call *call, size_t index, size_t count) {
  const Port *port = &call->definition->inputs[index];
  const Value *value = input_value(call, index);
  size_t bytes = 0;
  if (!value || !succeeded(call, ort.GetTensorSizeInBytes(value, &bytes))) return NULL;
  if (port->type == INT32_TENSOR) shaped_input(call, index); /* indices that are really the cache could change later */
  const size_t actual = port->type == UINT8_TENSOR ? bytes : bytes / 4;
  const void *data = data_of(call, value, port->type);
  return require(call, actual == count, "input %s has %zu elements, not %zu", port->name, actual, count) ? data : NULL;
}

size_t live_rows(Call *call, size_t index, size_t rows) {
  const int32_t *live = sized_input(call, index, 1);
  if (!live) return call->fault ? 0 : rows;
  return require(call, *live >= 0 && (size_t)*live <= rows, "%d of %zu rows are live", *live, rows) ? (size_t)*live : 0;
}

Norm norm_inputs(Call *call, Norm norm, size_t index, size_t width) {
  norm.weight = sized_input(call, index, width);
  norm.bias = sized_input(call, index + 1, width);
  const bool agree = norm.weight ? norm.kind != NO_NORM : norm.kind == NO_NORM && !norm.bias;
  require(call, agree, "input %s and attribute norm must come together", call->definition->inputs[index].name);
  return norm;
}

Matrix matrix_input(Call *call, size_t index, Encoding encoding, size_t outputs, size_t inputs) {
  const size_t panels = divide_up(outputs, PANEL);
  size_t bytes = panels * panel_bytes(encoding, inputs);
  const Value *value = is_sparse(encoding) ? input_value(call, index) : NULL;
  if (value && succeeded(call, ort.GetTensorSizeInBytes(value, &bytes))) /* the kernels check the rest as they read */
    require(call, bytes >= (panels + 1) * sizeof(uint64_t) + SPARSE_SLACK, "input %s is too short for its offsets",
            call->definition->inputs[index].name);
  return (Matrix){.data = sized_input(call, index, bytes), .bytes = bytes, .encoding = encoding};
}

void *output_like(Call *call, size_t index, const Tensor *like, size_t width) {
  Tensor tensor = *like;
  tensor.shape[tensor.rank - 1] = (int64_t)width;
  size_t count = 0;
  Value *value = NULL;
  const size_t wire = call->wires ? call->wires->outputs[index] : index;
  if (!call->fault && succeeded(call, ort.KernelContext_GetOutputCount(call->context, &count)) && wire < count)
    succeeded(call, ort.KernelContext_GetOutput(call->context, wire, tensor.shape, tensor.rank, &value));
  const Port *port = &call->definition->outputs[index];
  size_t bytes = 0;
  if (!require(call, value, "output %s is missing", port->name) || !succeeded(call, ort.GetTensorSizeInBytes(value, &bytes)))
    return NULL;
  require(call, bytes == tensor.rows * width * (port->type == UINT8_TENSOR ? 1 : 4), "output %s has the wrong size", port->name);
  if (call->wires) call->written[wire] = value;
  return data_of(call, value, port->type);
}

float *matrix_output(Call *call, size_t rows, size_t width) {
  return output_like(call, 0, &(Tensor){.rank = 2, .rows = rows, .shape = {(int64_t)rows}}, width);
}

void *call_memory(Call *call, size_t bytes) {
  void *memory = call->fault ? NULL : plan_memory(call->plan, bytes);
  require(call, memory, "out of memory");
  return memory;
}

void add_stage(Call *call, Stage stage, size_t job_bytes) {
  void *job = stage.tasks ? call_memory(call, job_bytes) : NULL;
  if (!job) return;
  stage.job = memcpy(job, stage.job, job_bytes);
  require(call, plan_stage(call->plan, stage), "the work is too large");
}

static void launch(void *memory, void (*work)(void *team, size_t index), void *team, size_t count) {
  Call *call = memory;
  succeeded(call, ort.KernelContext_ParallelFor(call->context, work, count, 0, team));
}

void finish_plan(Call *call, atomic_size_t *threads_seen) {
  if (!call->fault) require(call, run_plan(call->plan, threads_seen, launch, call), "out of memory");
  require(call, !call->plan->damaged, "a sparse matrix is damaged: its offsets and masks disagree");
  free_plan(call->plan);
}
