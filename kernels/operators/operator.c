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

/* False if it is absent. One that is too long reads as empty. */
static bool text_attribute(Call *call, const char *name, Name *value) {
  size_t size = sizeof value->text;
  *value = (Name){""};
  return found(ort.KernelInfoGetAttribute_string(call->info, prefixed(call, name).text, value->text, &size)) || size != sizeof value->text;
}

int choice_attribute(Call *call, const char *name, const char *const *choices, size_t count, int fallback) {
  Name value;
  if (!text_attribute(call, name, &value) && fallback >= 0) return fallback;
  for (size_t i = 0; i < count; i++)
    if (!strcmp(value.text, choices[i])) return (int)i;
  require(call, false, "attribute %s is missing or has an unknown value", name);
  return 0;
}

const Encoding *encoding_attribute(Call *call, const char *name, const Encoding *fallback) {
  Name value;
  const Encoding *encoding = text_attribute(call, name, &value) ? find_encoding(value.text) : fallback;
  require(call, encoding, "attribute %s is missing or has an unknown value", name);
  return encoding ? encoding : find_encoding("float32");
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
