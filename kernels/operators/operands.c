/* Checked access to a node's tensors. ONNX Runtime is asked about each only once: after a step has streamed the weights,
 * nothing of it is in the processor's caches, and a chain has thousands of ports. */
#include <stdlib.h>

#include "operators/operator.h"

static void describe(Call *call, const Value *value, Tensor *tensor) {
  ShapeInfo *info;
  if (!succeeded(call, ort.GetTensorTypeAndShape(value, &info))) return;
  if (succeeded(call, ort.GetTensorElementType(info, &tensor->type)) &&
      succeeded(call, ort.GetDimensionsCount(info, &tensor->rank)) &&
      require(call, tensor->rank <= MAX_RANK, "a tensor has rank %zu", tensor->rank) &&
      succeeded(call, ort.GetDimensions(info, tensor->shape, tensor->rank)) &&
      succeeded(call, ort.GetTensorSizeInBytes(value, &tensor->bytes)) &&
      succeeded(call, ort.GetTensorMutableData(value, &tensor->data)))
    require(call, tensor->type == UINT8_TENSOR || (uintptr_t)tensor->data % 4 == 0, "a tensor is not aligned");
  ort.ReleaseTensorTypeAndShapeInfo(info);
  tensor->rows = tensor->width = 1;
  for (size_t axis = 0; axis < tensor->rank && !call->fault; axis++) {
    tensor->rows *= tensor->width;
    tensor->width = (size_t)tensor->shape[axis];
  }
}

Tensor *constant_operands(Call *call, size_t output_count) {
  size_t count = 0;
  succeeded(call, ort.KernelInfo_GetInputCount(call->info, &count));
  Tensor *operands = calloc(call->operand_count = output_count + count, sizeof *operands);
  for (size_t i = 0; i < count && require(call, operands, "out of memory"); i++) {
    int is_constant = 0;
    const Value *value;
    if (succeeded(call, ort.KernelInfoGetConstantInput_tensor(call->info, i, &is_constant, &value)) && is_constant)
      describe(call, value, operands + output_count + i);
  }
  return operands;
}

/* NULL if it is absent, or after a fault. */
static const Tensor *input(Call *call, size_t index) {
  const Port *port = &call->definition->inputs[index];
  const size_t wire = call->wires ? call->wires->inputs[index] : call->output_count + index;
  Tensor *tensor = wire < call->operand_count && !call->fault ? call->operands + wire : NULL;
  if (tensor && !tensor->type &&
      require(call, wire >= call->output_count, "input %s is read before it is written", port->name)) {
    size_t count = 0;
    const Value *value = NULL;
    if (succeeded(call, ort.KernelContext_GetInputCount(call->context, &count)) && wire - call->output_count < count &&
        succeeded(call, ort.KernelContext_GetInput(call->context, wire - call->output_count, &value)) && value)
      describe(call, value, tensor);
  }
  if (tensor && tensor->type)
    return require(call, tensor->type == port->type, "input %s has the wrong type", port->name) ? tensor : NULL;
  require(call, index >= call->definition->required_inputs, "input %s is missing", port->name);
  return NULL;
}

static Tensor checked_shape(Call *call, size_t index, bool may_have_no_rows) {
  const char *name = call->definition->inputs[index].name;
  const Tensor *tensor = input(call, index);
  require(call, tensor && tensor->rank, "input %s has no dimensions", name);
  for (size_t axis = 0; !call->fault && axis < tensor->rank; axis++) {
    const int64_t size = tensor->shape[axis];
    const int64_t least = may_have_no_rows && axis + 1 < tensor->rank ? 0 : 1;
    require(call, size >= least && size <= MAX_SIZE, "input %s has a dimension of %lld", name, (long long)size);
  }
  return call->fault ? (Tensor){.rank = 1, .rows = 1, .width = 1} : *tensor;
}

Tensor shaped_input(Call *call, size_t index) { return checked_shape(call, index, false); }

Tensor rows_input(Call *call, size_t index) { return checked_shape(call, index, true); }

const void *sized_input(Call *call, size_t index, size_t count) {
  const Tensor *tensor = input(call, index);
  if (!tensor) return NULL;
  const char *name = call->definition->inputs[index].name;
  const size_t actual = tensor->rows * tensor->width;
  return require(call, actual == count, "input %s has %zu elements, not %zu", name, actual, count) ? tensor->data : NULL;
}

const void *bytes_input(Call *call, size_t index, size_t *bytes) {
  const Tensor *tensor = input(call, index);
  *bytes = tensor ? tensor->bytes : 0;
  return tensor ? tensor->data : NULL;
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

Matrix matrix_input(Call *call, size_t index, const Encoding *encoding, size_t outputs, size_t inputs) {
  size_t bytes = divide_up(outputs, PANEL) * panel_bytes(encoding, inputs);
  if (is_sparse(encoding->layout) && bytes_input(call, index, &bytes))
    require(call, bytes >= least_sparse_bytes(outputs), "input %s is too short for its offsets", call->definition->inputs[index].name);
  return (Matrix){.data = sized_input(call, index, bytes), .bytes = bytes, .encoding = encoding};
}

void *output_like(Call *call, size_t index, const Tensor *like, size_t width) {
  const Port *port = &call->definition->outputs[index];
  const size_t wire = call->wires ? call->wires->outputs[index] : index;
  Tensor *tensor = call->operands + wire;
  if (!call->fault && !tensor->type) {
    Tensor wanted = *like;
    wanted.shape[wanted.rank - 1] = (int64_t)width;
    size_t count = 0;
    Value *value = NULL;
    if (succeeded(call, ort.KernelContext_GetOutputCount(call->context, &count)) && wire < count)
      succeeded(call, ort.KernelContext_GetOutput(call->context, wire, wanted.shape, wanted.rank, &value));
    if (require(call, value, "output %s is missing", port->name)) describe(call, value, tensor);
  }
  const bool fits = tensor->type == port->type && tensor->rows == like->rows && tensor->width == width;
  return require(call, fits, "output %s has the wrong size", port->name) ? tensor->data : NULL;
}

float *matrix_output(Call *call, size_t rows, size_t width) {
  return output_like(call, 0, &(Tensor){.rank = 2, .rows = rows, .shape = {(int64_t)rows}}, width);
}
