/* What an operator is, and the checked access through which it reads its attributes and tensors.
 *
 * A Call remembers its first fault. After one, the accessors return harmless values, so an operator fetches all that
 * it needs, looks at `fault` once, and only then adds its stages to the plan. */
#pragma once

#include "kernels.h"
#include "operators/ort_api.h"
#include "operators/plan.h"

enum { MAX_RANK = 8, MAX_SIZE = 1 << 24 }; /* products of two sizes, and sums of a few, cannot overflow */

enum { MOST_INPUTS = 20, MOST_OUTPUTS = 2 };

typedef struct Operator Operator;

/* Any tensor, seen as [rows, width], where width is its last dimension. */
typedef struct {
  void *data;
  ElementType type;
  size_t bytes, rank, rows, width;
  int64_t shape[MAX_RANK];
} Tensor;

/* Where a member of a chain finds its ports: see chain.c. */
typedef struct {
  uint32_t inputs[MOST_INPUTS], outputs[MOST_OUTPUTS];
} Wires;

typedef struct {
  const Operator *definition;
  const Kernels *kernels;
  Status *fault;
  /* While attributes are read: */
  const KernelInfo *info;
  char prefix[16];
  /* While planning: */
  Context *context;
  Plan *plan;
  size_t threads;     /* how many are expected */
  const Wires *wires; /* NULL outside a chain, where ports are the node's own */
  Tensor *operands;   /* the node's outputs and then its inputs, as far as they have been seen: the others have no type */
  size_t output_count, operand_count;
} Call;

typedef struct {
  const char *name;
  ElementType type;
} Port;

struct Operator {
  const char *name;
  const Port *inputs, *outputs;
  size_t input_count, required_inputs, output_count, settings_bytes;
  void (*configure)(Call *, void *settings);
  void (*plan)(Call *, const void *settings);
  void (*release)(void *settings); /* optional */
};

extern const Operator attention_operator, chain_operator, embedding_operator, experts_operator, join_operator,
    linear_operator, norm_operator, pick_operator, rotation_operator, scan_operator, short_conv_operator;

enum { MEMBER_KINDS = 10 };
extern const Operator *const member_operators[MEMBER_KINDS]; /* all but Chain */

/* Both give whether the call is still free of faults. */
__attribute__((cold, format(printf, 2, 3))) bool refuse(Call *, const char *format, ...);
#define require(call, holds, ...) ({ (holds) ? !(call)->fault : refuse(call, __VA_ARGS__); })

bool succeeded(Call *, Status *);

/* Attributes. A negative fallback means that the attribute is required. */
size_t size_attribute(Call *, const char *name, int64_t minimum, int64_t fallback);
float float_attribute(Call *, const char *name, float fallback);
int choice_attribute(Call *, const char *name, const char *const *choices, size_t count, int fallback);
const Encoding *encoding_attribute(Call *, const char *name, const Encoding *fallback); /* NULL: it is required */
Activation activation_attribute(Call *);
Norm norm_attributes(Call *);

/* The node's operands, with only its constant inputs filled in. The caller frees them. Sets `operand_count`. */
Tensor *constant_operands(Call *, size_t output_count);

Tensor shaped_input(Call *, size_t index);
Tensor rows_input(Call *, size_t index); /* the same, but it may have no rows */
/* An input that must have `count` elements, whatever its shape. NULL if it is optional and absent. */
const void *sized_input(Call *, size_t index, size_t count);
/* An input of any size. Sets `bytes`. */
const void *bytes_input(Call *, size_t index, size_t *bytes);
/* How many of `rows` rows are in use, by the optional input at `index`. The others are neither read nor written. */
size_t live_rows(Call *, size_t index, size_t rows);
/* Completes a norm from its weight at `index` and its bias at `index + 1`. */
Norm norm_inputs(Call *, Norm settings, size_t index, size_t width);
Matrix matrix_input(Call *, size_t index, const Encoding *, size_t outputs, size_t inputs);
/* An output shaped like `like`, but `width` wide. */
void *output_like(Call *, size_t index, const Tensor *like, size_t width);
/* A float output of [rows, width]. */
float *matrix_output(Call *, size_t rows, size_t width);

/* Zeroed memory that lasts until the plan has run. NULL after a fault. */
void *call_memory(Call *, size_t bytes);
/* Keeps a copy of the stage's job, which is `job_bytes` long. Does nothing after a fault, or with no tasks. */
void add_stage(Call *, Stage, size_t job_bytes);
/* Runs the stages on ONNX Runtime's threads unless there was a fault, and frees them. */
void finish_plan(Call *, atomic_size_t *threads_seen);
