#include "operators/operator.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool refuse(Call *call, const char *format, ...) {
  if (!call->fault) {
    char message[256];
    const int used = snprintf(message, sizeof message, "%s: ", call->definition->name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, sizeof message - (size_t)used, format, arguments);
    va_end(arguments);
    call->fault = ort.CreateStatus(INVALID_ARGUMENT, message);
  }
  return false;
}

bool succeeded(Call *call, Status *status) {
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
      [SHIFTED_INT5] = "shifted_int5", [SHIFTED_INT4] = "shifted_int4", [FINE_INT8] = "fine_int8",
      [COMPACT_INT6] = "compact_int6", [COMPACT_INT5] = "compact_int5", [COMPACT_INT4] = "compact_int4",
  };
  return (Encoding)choice_attribute(call, name, names, COUNT(names), fallback);
}

Encoding gate_encoding_attribute(Call *call, Encoding matrix) {
  const Encoding gate = encoding_attribute(call, "gate_encoding", (int)matrix);
  require(call, is_quantized(gate) == is_quantized(matrix) && code_bits(gate) == code_bits(matrix) &&
                    (gate == FINE_INT8) == (matrix == FINE_INT8),
          "the gate must have as many bits as the weights");
  return gate;
}

Activation activation_attribute(Call *call) {
  static const char *const names[] = {
      [IDENTITY] = "none", [GELU] = "gelu", [GELU_TANH] = "gelu_tanh", [QUICK_GELU] = "quick_gelu", [RELU] = "relu",
      [RELU2] = "relu2",   [SILU] = "silu", [SIGMOID] = "sigmoid",     [SOFT_CAP] = "soft_cap",     [CLAMPED_SWIGLU] = "clamped_swiglu",
  };
  return (Activation)choice_attribute(call, "activation", names, COUNT(names), IDENTITY);
}

Norm norm_attributes(Call *call) {
  static const char *const names[] = {[NO_NORM] = "none", [LAYER_NORM] = "layer", [RMS_NORM] = "rms"};
  const NormKind kind = (NormKind)choice_attribute(call, "norm", names, COUNT(names), NO_NORM);
  return (Norm){.kind = kind, .epsilon = float_attribute(call, "epsilon", kind == NO_NORM ? 0 : -1)};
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
