/* Presenting the operators to ONNX Runtime. */
#include <stdatomic.h>
#include <stdlib.h>

#include "operators/operator.h"
#include "operators/system.h"

/* OPERATOR_DOMAIN in graph_tools/fused/layout.py. */
#define DOMAIN_NAME "ai.stillshape.v1"

Runtime ort;
const Operator *const member_operators[MEMBER_KINDS] = {
    &attention_operator, &embedding_operator, &experts_operator,  &join_operator, &linear_operator,
    &norm_operator,      &pick_operator,      &rotation_operator, &scan_operator, &short_conv_operator,
};

typedef struct {
  CustomOp table;
  const Operator *definition;
} Registered;

typedef struct {
  const Operator *definition;
  const Kernels *kernels;
  atomic_size_t threads_seen;
  max_align_t settings[];
} Node;

static const Operator *definition_of(const CustomOp *op) { return ((const Registered *)op)->definition; }
static const char *get_name(const CustomOp *op) { return definition_of(op)->name; }
static size_t input_count(const CustomOp *op) { return definition_of(op)->input_count; }
static size_t output_count(const CustomOp *op) { return definition_of(op)->output_count; }
static ElementType input_type(const CustomOp *op, size_t i) { return definition_of(op)->inputs[i].type; }
static ElementType output_type(const CustomOp *op, size_t i) { return definition_of(op)->outputs[i].type; }

static int input_kind(const CustomOp *op, size_t i) {
  const Operator *definition = definition_of(op);
  return definition == &chain_operator ? VARIADIC_PORT : i < definition->required_inputs ? REQUIRED_PORT : OPTIONAL_PORT;
}

static int output_kind(const CustomOp *op, size_t i) {
  return definition_of(op) == &chain_operator && i ? VARIADIC_PORT : REQUIRED_PORT;
}

static const char *on_the_cpu(const CustomOp *op) {
  (void)op;
  return NULL;
}

static int default_memory(const CustomOp *op, size_t i) {
  (void)op, (void)i;
  return 0;
}

static int one(const CustomOp *op) { return (void)op, 1; }
static int zero(const CustomOp *op) { return (void)op, 0; }

static void destroy(void *kernel) {
  Node *node = kernel;
  if (node && node->definition && node->definition->release) node->definition->release(node->settings);
  free(node);
}

static Status *create(const CustomOp *op, const void *api, const KernelInfo *info, void **result) {
  (void)api;
  Call call = {.definition = definition_of(op), .kernels = choose_kernels(), .info = info};
  Node *node = calloc(1, sizeof *node + call.definition->settings_bytes);
  require(&call, call.kernels, "this processor cannot run the kernels that STILLSHAPE_ISA names");
  if (require(&call, node, "out of memory")) {
    node->definition = call.definition;
    node->kernels = call.kernels;
    /* Work is cut for the most threads that have come so far. With this attribute, the first run is cut for more. */
    atomic_init(&node->threads_seen, size_attribute(&call, "expected_threads", 0, 0));
    if (call.definition->configure) call.definition->configure(&call, node->settings);
  }
  if (call.fault) destroy(node);
  *result = call.fault ? NULL : node;
  return call.fault;
}

static Status *compute(void *kernel, Context *context) {
  Node *node = kernel;
  Plan plan = {0};
  Tensor operands[MOST_OUTPUTS + MOST_INPUTS] = {0};
  Call call = {.definition = node->definition, .kernels = node->kernels, .context = context, .plan = &plan,
               .operands = operands, .output_count = MOST_OUTPUTS, .operand_count = COUNT(operands),
               .threads = atomic_load(&node->threads_seen)};
  node->definition->plan(&call, node->settings);
  finish_plan(&call, &node->threads_seen);
  return call.fault;
}

static Status *create_domain(const AnyFunction *functions, Domain **domain) {
  static Registered registered[MEMBER_KINDS + 1];
#define LOOK_UP(name, position, result, parameters) ort.name = (result(*) parameters)functions[position];
  API_FUNCTIONS(LOOK_UP)
  Status *status = ort.CreateCustomOpDomain(DOMAIN_NAME, domain);
  for (size_t i = 0; i < COUNT(registered) && !status; i++) {
    registered[i].definition = i < MEMBER_KINDS ? member_operators[i] : &chain_operator;
    registered[i].table = (CustomOp){
        .version = CUSTOM_OP_VERSION,
        .GetName = get_name,
        .GetExecutionProviderType = on_the_cpu,
        .GetInputType = input_type,
        .GetInputTypeCount = input_count,
        .GetOutputType = output_type,
        .GetOutputTypeCount = output_count,
        .KernelDestroy = destroy,
        .GetInputCharacteristic = input_kind,
        .GetOutputCharacteristic = output_kind,
        .GetInputMemoryType = default_memory,
        .GetVariadicInputMinArity = one,
        .GetVariadicInputHomogeneity = zero,
        .GetVariadicOutputMinArity = one,
        .GetVariadicOutputHomogeneity = one,
        .CreateKernelV2 = create,
        .KernelComputeV2 = compute,
    };
    status = ort.CustomOpDomain_Add(*domain, &registered[i].table);
  }
  if (status) *domain = NULL;
  return status;
}

EXPORT Status *RegisterCustomOps(SessionOptions *options, const ApiBase *base) {
  static atomic_flag busy = ATOMIC_FLAG_INIT;
  static Domain *domain; /* shared by all sessions, and never released */
  const AnyFunction *functions = base->GetApi(API_VERSION);
  if (!functions) {
    Status *(*create_status)(int, const char *) = (Status * (*)(int, const char *)) base->GetApi(1)[0];
    return create_status(INVALID_ARGUMENT, "Stillshape's kernels need ONNX Runtime 1.23 or newer");
  }
  while (atomic_flag_test_and_set(&busy)) yield_core();
  Status *status = domain ? NULL : create_domain(functions, &domain);
  atomic_flag_clear(&busy);
  return status ? status : ort.AddCustomOpDomain(options, domain);
}
