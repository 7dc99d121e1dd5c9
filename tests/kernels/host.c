/* Stands in for ONNX Runtime where it cannot run, as under qemu: one call of one operator, from standard input.
 *
 * In:  "operator threads in_place attributes inputs\n", a line "name kind value" for each attribute, and for each input
 *      "type rank dimensions...\n" and its bytes. Type 0 is an absent input.
 * Out: "rank dimensions...\n", the result's bytes, and then the cache's. A fault goes to standard error. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "operators/ort_api.h"

struct Value {
  ElementType type;
  size_t rank, bytes;
  int64_t shape[8];
  void *data;
};

static struct { char name[64], kind, text[256]; } attributes[4096];
static Value inputs[256], outputs[64];
static size_t attribute_count, input_count, threads, in_place;
static char wanted[32];
static const CustomOp *chosen;

Status *RegisterCustomOps(SessionOptions *, const ApiBase *);

static void allocate(Value *value) {
  value->bytes = value->type == UINT8_TENSOR ? 1 : 4;
  for (size_t axis = 0; axis < value->rank; axis++) value->bytes *= (size_t)value->shape[axis];
  value->data = calloc(1, value->bytes);
}

static const char *attribute(const char *name, char kind) {
  for (size_t i = 0; i < attribute_count; i++)
    if (attributes[i].kind == kind && !strcmp(attributes[i].name, name)) return attributes[i].text;
  return NULL;
}

static Status *CreateStatus(int code, const char *message) { return (Status *)strdup(message); }
static void ReleaseStatus(Status *status) { free(status); }
static void ReleaseTensorTypeAndShapeInfo(ShapeInfo *info) {}
static Status *CreateCustomOpDomain(const char *name, Domain **domain) { return NULL; }
static Status *AddCustomOpDomain(SessionOptions *options, Domain *domain) { return NULL; }
static Status *GetTensorMutableData(const Value *value, void **data) { return *data = value->data, NULL; }
static Status *GetTensorSizeInBytes(const Value *value, size_t *bytes) { return *bytes = value->bytes, NULL; }
static Status *GetTensorTypeAndShape(const Value *value, ShapeInfo **info) { return *info = (ShapeInfo *)value, NULL; }
static Status *GetTensorElementType(const ShapeInfo *info, ElementType *type) { return *type = ((Value *)info)->type, NULL; }
static Status *GetDimensionsCount(const ShapeInfo *info, size_t *rank) { return *rank = ((Value *)info)->rank, NULL; }
static Status *KernelContext_GetInputCount(const Context *context, size_t *count) { return *count = input_count, NULL; }
static Status *KernelContext_GetOutputCount(const Context *context, size_t *count) { return *count = sizeof outputs / sizeof *outputs, NULL; }

static Status *KernelInfo_GetInputCount(const KernelInfo *info, size_t *count) { return *count = input_count, NULL; }

static Status *KernelInfoGetConstantInput_tensor(const KernelInfo *info, size_t index, int *is_constant, const Value **value) {
  return *is_constant = 0, NULL;
}

static Status *CustomOpDomain_Add(Domain *domain, const CustomOp *op) {
  if (!strcmp(op->GetName(op), wanted)) chosen = op;
  return NULL;
}

static Status *GetDimensions(const ShapeInfo *info, int64_t *shape, size_t rank) {
  memcpy(shape, ((Value *)info)->shape, rank * sizeof *shape);
  return NULL;
}

static Status *KernelInfoGetAttribute_float(const KernelInfo *info, const char *name, float *value) {
  return attribute(name, 'f') ? *value = strtof(attribute(name, 'f'), NULL), NULL : CreateStatus(0, "absent");
}

static Status *KernelInfoGetAttribute_int64(const KernelInfo *info, const char *name, int64_t *value) {
  return attribute(name, 'i') ? *value = atoll(attribute(name, 'i')), NULL : CreateStatus(0, "absent");
}

static Status *KernelInfoGetAttribute_string(const KernelInfo *info, const char *name, char *text, size_t *size) {
  const char *found = attribute(name, 's');
  const size_t room = *size;
  if (found) *size = strlen(found) + 1;
  return found && *size <= room ? strcpy(text, found), NULL : CreateStatus(0, "absent or too long");
}

static Status *KernelContext_GetInput(const Context *context, size_t index, const Value **value) {
  return *value = inputs[index].type ? inputs + index : NULL, NULL;
}

static Status *KernelContext_GetOutput(Context *context, size_t index, const int64_t *shape, size_t rank, Value **value) {
  *value = outputs + index;
  const size_t last_port = chosen->GetOutputTypeCount(chosen) - 1; /* Chain's stands for all that follow */
  **value = (Value){chosen->GetOutputType(chosen, index < last_port ? index : last_port), rank};
  memcpy((*value)->shape, shape, rank * sizeof *shape);
  allocate(*value);
  for (Value *input = inputs; input < inputs + input_count; input++)
    if (in_place && (*value)->type == UINT8_TENSOR && input->type == UINT8_TENSOR && input->rank == 2)
      (*value)->data = input->data; /* the cache */
  return NULL;
}

typedef struct {
  void (*run)(void *, size_t);
  void *argument;
  size_t count;
  atomic_size_t next;
} Loop;

static void *take_turns(void *memory) {
  Loop *loop = memory;
  for (size_t index; (index = loop->next++) < loop->count;) loop->run(loop->argument, index);
  return NULL;
}

static Status *KernelContext_ParallelFor(const Context *context, void (*run)(void *, size_t), size_t count, size_t batches,
                                         void *argument) {
  Loop loop = {run, argument, count};
  pthread_t others[64];
  for (size_t i = 1; i < threads; i++) pthread_create(others + i, NULL, take_turns, &loop);
  take_turns(&loop);
  for (size_t i = 1; i < threads; i++) pthread_join(others[i], NULL);
  return NULL;
}

static const AnyFunction *get_api(uint32_t version) {
#define ENTRY(name, position, result, parameters) [position] = (AnyFunction)name,
  static const AnyFunction table[] = {API_FUNCTIONS(ENTRY)};
  return table;
}

int main(void) {
  scanf("%31s %zu %zu %zu %zu", wanted, &threads, &in_place, &attribute_count, &input_count);
  for (size_t i = 0; i < attribute_count; i++) scanf("%63s %c %255s", attributes[i].name, &attributes[i].kind, attributes[i].text);
  for (Value *value = inputs; value < inputs + input_count; value++) {
    scanf("%u %zu", &value->type, &value->rank);
    for (size_t axis = 0; axis < value->rank; axis++) scanf("%ld", value->shape + axis);
    getchar();
    allocate(value);
    if (value->type) fread(value->data, 1, value->bytes, stdin);
  }
  void *kernel;
  Status *fault = RegisterCustomOps(NULL, &(ApiBase){get_api});
  if (fault || (fault = chosen->CreateKernelV2(chosen, NULL, NULL, &kernel)) || (fault = chosen->KernelComputeV2(kernel, NULL)))
    return fputs((char *)fault, stderr), 1;
  const Value *result = outputs, *cache = outputs + 1;
  if (!strcmp(wanted, "Chain")) /* its cache comes first, and its logits last */
    for (cache = outputs; result[1].type;) result++;
  printf("%zu", result->rank);
  for (size_t axis = 0; axis < result->rank; axis++) printf(" %ld", result->shape[axis]);
  putchar('\n');
  fwrite(result->data, 1, result->bytes, stdout);
  if (cache->data) fwrite(cache->data, 1, cache->bytes, stdout);
}
