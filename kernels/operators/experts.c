/* Experts: y = residual + the sum, over a row's chosen experts, of share * down(activation(gate(n)) * up(n)), n = norm(x).
 * With no gate, an expert is down(activation(up(n))).
 *
 * A row with one of its experts is a pair. Pairs are grouped by expert, and each group is two Linear jobs. Which experts
 * are chosen is known only while the plan runs, so there are tasks for the most bands possible. Spare ones return at once. */
#include <string.h>

#include "operators/operator.h"
#include "operators/routing.h"

enum {
  X, SCORES, UP, DOWN, LIVE, GATE, RESIDUAL, NORM_WEIGHT, NORM_BIAS,
  GATE_BIAS, UP_BIAS, DOWN_BIAS, UP_COLUMN_SCALE, DOWN_COLUMN_SCALE, CHOICE_BIAS, EXPERT_SCALE
};
static const Port inputs[] = {
    {"x", FLOAT_TENSOR},           {"scores", FLOAT_TENSOR},          {"up", UINT8_TENSOR},
    {"down", UINT8_TENSOR},        {"live", INT32_TENSOR},            {"gate", UINT8_TENSOR},
    {"residual", FLOAT_TENSOR},    {"norm_weight", FLOAT_TENSOR},     {"norm_bias", FLOAT_TENSOR},
    {"gate_bias", FLOAT_TENSOR},   {"up_bias", FLOAT_TENSOR},         {"down_bias", FLOAT_TENSOR},
    {"up_column_scale", FLOAT_TENSOR}, {"down_column_scale", FLOAT_TENSOR}, {"choice_bias", FLOAT_TENSOR},
    {"expert_scale", FLOAT_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

enum { UPWARD, DOWNWARD, PRODUCTS };
enum { TASK_OUTPUTS = 4 * PANEL }; /* as many as the widest strip has */

typedef struct {
  size_t first_pair;
  Linear products[PRODUCTS];
} Group;

typedef struct {
  const Group *group; /* NULL in a spare one */
  size_t band;
} GroupBand;

typedef struct {
  const Kernels *kernels;
  Router router;
  Linear products[PRODUCTS]; /* what all experts' share, with the stacked matrices and vectors */
  size_t rows, pairs;
  const float *scores, *residual;
  float *y;
  /* Written while the plan runs: */
  Choice *choices;     /* [rows, chosen] */
  uint32_t *pair_rows; /* [pairs] */
  const Group **pair_groups;
  Group *groups;
  GroupBand *bands;
} Job;

typedef struct {
  const Job *job;
  size_t product;
} ProductJob;

static void configure(Call *call, void *memory) {
  static const char *const scorings[] = {[SOFTMAX] = "softmax", [SIGMOID_SCORES] = "sigmoid"};
  Job *job = memory;
  Router *router = &job->router;
  Linear *up = job->products + UPWARD, *down = job->products + DOWNWARD;
  job->kernels = call->kernels;
  router->experts = size_attribute(call, "experts", 1, -1);
  router->chosen = size_attribute(call, "chosen", 1, -1);
  router->scoring = (Scoring)choice_attribute(call, "scoring", scorings, COUNT(scorings), SOFTMAX);
  router->renormalized = size_attribute(call, "renormalized", 0, 1);
  router->scale = float_attribute(call, "scale", 1);
  require(call, router->chosen <= router->experts && router->experts <= MOST_EXPERTS,
          "there must be from `chosen` to %d experts", MOST_EXPERTS);
  router->share_epsilon = float_attribute(call, "share_epsilon", 1e-6f);
  router->groups = size_attribute(call, "groups", 1, 1);
  router->chosen_groups = size_attribute(call, "chosen_groups", 1, 1);
  const size_t members = router->experts / router->groups;
  require(call, members * router->groups == router->experts && router->chosen_groups <= router->groups &&
                    router->chosen <= router->chosen_groups * members && (members > 1 || router->groups == 1),
          "the groups must be equal, have two experts each, and offer enough to choose from");
  up->inputs = down->outputs = down->stride = size_attribute(call, "inputs", 1, -1);
  up->outputs = up->stride = down->inputs = size_attribute(call, "width", 1, -1);
  up->matrix.encoding = encoding_attribute(call, "up_encoding", NULL);
  up->gate.encoding = encoding_attribute(call, "gate_encoding", up->matrix.encoding);
  down->matrix.encoding = encoding_attribute(call, "down_encoding", NULL);
  up->norm = norm_attributes(call);
  up->activation = activation_attribute(call);
  up->limit = float_attribute(call, "limit", 0);
}

/* ---- A stack is each expert's matrix, and then where each ends, as uint64. In a sparse stack some may be dense. */

static uint64_t end_of(const Matrix *stack, size_t experts, size_t expert) {
  uint64_t end;
  memcpy(&end, stack->data + stack->bytes - (experts - expert) * sizeof end, sizeof end);
  return end;
}

static size_t dense_bytes(const Linear *product, const Encoding *encoding) {
  return divide_up(product->outputs, PANEL) * panel_bytes(encoding, product->inputs);
}

static void bind_stack(Call *call, const Linear *product, Matrix *stack, size_t experts, size_t port, size_t bias_port) {
  stack->data = bytes_input(call, port, &stack->bytes);
  if (port == GATE && !stack->data) return;
  stack->bias = sized_input(call, bias_port, experts * product->outputs);
  const size_t table = experts * sizeof(uint64_t), dense = dense_bytes(product, stack->encoding);
  bool sound = !call->fault && stack->bytes > table;
  for (uint64_t expert = 0, start = 0, end; sound && expert < experts; expert++, start = end) {
    end = end_of(stack, experts, expert);
    const bool may_be_sparse = is_sparse(stack->encoding->layout) && end - start >= least_sparse_bytes(product->outputs);
    sound = start < end && end <= stack->bytes - table && (end - start == dense || may_be_sparse);
  }
  require(call, sound, "input %s is damaged: its matrices and their ends disagree", inputs[port].name);
}

static Matrix matrix_of(const Linear *product, const Matrix *stack, size_t experts, size_t expert) {
  if (!stack->data) return *stack;
  const size_t start = expert ? end_of(stack, experts, expert - 1) : 0, bytes = end_of(stack, experts, expert) - start;
  const Encoding *encoding = bytes == dense_bytes(product, stack->encoding) ? dense_encoding(stack->encoding) : stack->encoding;
  return (Matrix){stack->data + start, bytes, encoding, stack->bias ? stack->bias + expert * product->outputs : NULL};
}

/* ---- The shared scratch: each product's results [pairs, outputs], then shifts [pairs], then the prepared rows. */

static float *results_of(const Job *job, size_t product, Scratch scratch) {
  return (float *)scratch.shared + (product == DOWNWARD ? job->pairs * job->products[UPWARD].outputs : 0);
}

static size_t scratch_bytes(const Job *job) {
  const Linear *up = job->products + UPWARD, *down = job->products + DOWNWARD;
  return job->pairs * ((up->outputs + down->outputs + 1) * sizeof(float) + larger(prepared_bytes(up), prepared_bytes(down)));
}

static Linear product_of(const Job *job, size_t product, size_t expert, size_t first_pair, size_t rows, Scratch scratch) {
  const Linear *all = job->products + product;
  float *shifts = results_of(job, DOWNWARD, scratch) + job->pairs * job->products[DOWNWARD].outputs;
  Linear own = *all;
  own.rows = rows;
  own.matrix = matrix_of(all, &all->matrix, job->router.experts, expert);
  own.gate = matrix_of(all, &all->gate, job->router.experts, expert);
  if (own.column_scale) own.column_scale += expert * own.inputs;
  if (product == UPWARD)
    own.picked = job->pair_rows + first_pair;
  else
    own.x = results_of(job, UPWARD, scratch) + first_pair * own.inputs;
  own.y = results_of(job, product, scratch) + first_pair * own.outputs;
  own.shifts = shifts + first_pair;
  own.prepared = (uint8_t *)(shifts + job->pairs) + first_pair * prepared_bytes(all);
  own.split = stillshape_split_linear(rows, own.outputs, job->kernels->widest_strip(&own), 1);
  return own;
}

/* ---- The stages */

static void route_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  const Router *router = &job->router;
  for (size_t row = first; row < end; row++) route(router, job->scores + row * router->experts, job->choices + row * router->chosen);
}

/* One task: a counting sort. */
static void group_pairs(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)first, (void)end;
  const Job *job = memory;
  uint32_t next[MOST_EXPERTS]; /* each expert's count of pairs, and then its next free one */
  memset(next, 0, job->router.experts * sizeof *next);
  for (size_t i = 0; i < job->pairs; i++) next[job->choices[i].expert]++;
  Group *group = job->groups;
  GroupBand *band = job->bands;
  for (size_t expert = 0, pair = 0; expert < job->router.experts; expert++) {
    const size_t rows = next[expert];
    if (!rows) continue;
    next[expert] = (uint32_t)(group->first_pair = pair);
    for (size_t product = 0; product < PRODUCTS; product++) group->products[product] = product_of(job, product, expert, pair, rows, scratch);
    for (size_t i = 0; i < group->products[UPWARD].split.bands; i++) *band++ = (GroupBand){group, i};
    for (size_t i = 0; i < rows; i++) job->pair_groups[pair++] = group;
    group++;
  }
  for (size_t i = 0; i < job->pairs; i++) {
    job->choices[i].pair = next[job->choices[i].expert]++;
    job->pair_rows[job->choices[i].pair] = (uint32_t)(i / job->router.chosen);
  }
}

static void prepare_pairs(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const ProductJob *stage = memory;
  for (size_t pair = first; pair < end; pair++) {
    const Group *group = stage->job->pair_groups[pair];
    stage->job->kernels->prepare(group->products + stage->product, pair - group->first_pair);
  }
}

static size_t tasks_of_band(const Linear *product) { return divide_up(product->outputs, TASK_OUTPUTS); }

/* The Linear job's own task at which a band's task number `index` begins. */
static size_t linear_task(const Linear *product, size_t band, size_t index) {
  return band * product->split.strips + index * product->split.strips / tasks_of_band(product);
}

static void multiply_bands(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const ProductJob *stage = memory;
  const size_t each = tasks_of_band(stage->job->products + stage->product);
  for (size_t count; first < end; first += count) {
    const GroupBand band = stage->job->bands[first / each];
    if (!band.group) return;
    const Linear *product = band.group->products + stage->product;
    count = smaller(end - first, each - first % each);
    stage->job->kernels->multiply(product, linear_task(product, band.band, first % each), linear_task(product, band.band, first % each + count));
  }
}

/* A thread waits for a product only once the pairs are grouped, since their preparation comes between. */
static void warm_band(const void *memory, size_t task, size_t piece) {
  const ProductJob *stage = memory;
  const size_t each = tasks_of_band(stage->job->products + stage->product);
  const GroupBand band = stage->job->bands[task / each];
  if (!band.group) return;
  const Linear *product = band.group->products + stage->product;
  stage->job->kernels->warm_weights(product, linear_task(product, band.band, task % each), piece);
}

static void sum_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  const size_t width = job->products[DOWNWARD].outputs;
  for (size_t row = first; row < end; row++) {
    float *y = memset(job->y + row * width, 0, width * sizeof(float));
    for (size_t i = 0; i < job->router.chosen; i++) {
      const Choice choice = job->choices[row * job->router.chosen + i];
      job->kernels->add_scaled(y, results_of(job, DOWNWARD, scratch) + choice.pair * width, choice.share, width);
    }
    if (job->residual) job->kernels->add_scaled(y, job->residual + row * width, 1, width);
  }
}

static void add_stages(Call *call, Job *job) {
  const size_t groups = smaller(job->pairs, job->router.experts), bands = groups + job->pairs / MOST_BAND_ROWS;
  if (!require(call, job->pairs <= MOST_TASKS, "the work is too large")) return;
  job->choices = call_memory(call, job->pairs * sizeof *job->choices);
  job->pair_rows = call_memory(call, job->pairs * sizeof *job->pair_rows);
  job->pair_groups = call_memory(call, job->pairs * sizeof *job->pair_groups);
  job->groups = call_memory(call, groups * sizeof *job->groups);
  job->bands = call_memory(call, bands * sizeof *job->bands);
  add_stage(call, (Stage){.tasks = job->rows, .shared_bytes = scratch_bytes(job), .job = job, .run = route_rows}, sizeof *job);
  add_stage(call, (Stage){.tasks = 1, .job = job, .run = group_pairs}, sizeof *job);
  for (size_t product = 0; product < PRODUCTS; product++) {
    const ProductJob stage = {job, product};
    const size_t tasks = bands * tasks_of_band(job->products + product);
    add_stage(call, (Stage){.tasks = job->pairs, .job = &stage, .run = prepare_pairs}, sizeof stage);
    add_stage(call, (Stage){.tasks = tasks, .job = &stage, .run = multiply_bands, .warm = warm_band}, sizeof stage);
  }
  add_stage(call, (Stage){.tasks = job->rows, .job = job, .run = sum_rows}, sizeof *job);
}

static void plan(Call *call, const void *settings) {
  Job *job = call_memory(call, sizeof *job);
  if (!job) return;
  *job = *(const Job *)settings;
  Linear *up = job->products + UPWARD, *down = job->products + DOWNWARD;
  const size_t experts = job->router.experts;
  const Tensor x = shaped_input(call, X);
  require(call, x.width == up->inputs, "input x is %zu wide, not %zu", x.width, up->inputs);
  job->rows = live_rows(call, LIVE, x.rows);
  job->pairs = job->rows * job->router.chosen;
  job->scores = sized_input(call, SCORES, x.rows * experts);
  job->residual = sized_input(call, RESIDUAL, x.rows * x.width);
  job->router.choice_bias = sized_input(call, CHOICE_BIAS, experts);
  job->router.expert_scale = sized_input(call, EXPERT_SCALE, experts);
  bind_stack(call, up, &up->gate, experts, GATE, GATE_BIAS);
  bind_stack(call, up, &up->matrix, experts, UP, UP_BIAS);
  bind_stack(call, down, &down->matrix, experts, DOWN, DOWN_BIAS);
  up->x = x.data;
  up->norm = norm_inputs(call, up->norm, NORM_WEIGHT, x.width);
  up->column_scale = sized_input(call, UP_COLUMN_SCALE, experts * up->inputs);
  down->column_scale = sized_input(call, DOWN_COLUMN_SCALE, experts * down->inputs);
  up->damaged = down->damaged = &call->plan->damaged;
  job->y = output_like(call, 0, &x, x.width);
  if (job->rows) add_stages(call, job);
}

const Operator experts_operator = {"Experts", inputs, outputs, COUNT(inputs), LIVE, 1, sizeof(Job), configure, plan, NULL};
