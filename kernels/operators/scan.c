/* Scan: the gated delta rule or Mamba-2, token by token, so that no cut of a sequence changes a bit.
 *
 * A state cannot be cut back, so it may lag behind the tokens. Its place holds the state, and then a ring of the prepared
 * rows that are not in it yet. `committed` gives, for each slot, how many positions the state holds before this step and
 * how many it shall hold after it. Rows past those work on a copy, and are gone through again by the next step. */
#include <string.h>

#include "operators/cache.h"

enum { GATE = OWN_PORTS, RATES, COMMITTED, STEP_BIAS, LOG_RATE, NORM_WEIGHT, SKIP, LIVE };
static const Port inputs[] = {
    CACHE_PORTS,
    {"gate", FLOAT_TENSOR},     {"rates", FLOAT_TENSOR},       {"committed", INT32_TENSOR}, {"step_bias", FLOAT_TENSOR},
    {"log_rate", FLOAT_TENSOR}, {"norm_weight", FLOAT_TENSOR}, {"skip", FLOAT_TENSOR},    {"live", INT32_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}, {"cache", UINT8_TENSOR}};

typedef struct {
  int32_t before, after;
} Committed;

typedef struct {
  const Kernels *kernels;
  size_t place_index;
  Scan scan;
  Place place;
  const Committed *committed; /* [slots] */
} Job;

static void configure(Call *call, void *memory) {
  static const char *const rules[] = {[DELTA_RULE] = "delta", [MAMBA_2] = "mamba2"};
  Job *job = memory;
  Scan *scan = &job->scan;
  job->kernels = call->kernels;
  job->place_index = size_attribute(call, "place", 0, 0);
  scan->rule = (ScanRule)choice_attribute(call, "rule", rules, COUNT(rules), -1);
  scan->heads = size_attribute(call, "heads", 1, -1);
  scan->key_heads = size_attribute(call, "key_heads", 1, -1);
  scan->key_size = size_attribute(call, "key_size", 1, -1);
  scan->value_size = size_attribute(call, "value_size", 1, -1);
  scan->norm_width = size_attribute(call, "norm_width", 1, -1);
  scan->epsilon = float_attribute(call, "epsilon", -1);
  require(call, scan->heads % scan->key_heads == 0, "key_heads must divide heads");
  require(call, scan->key_size <= MAX_HEAD && scan->value_size <= MAX_HEAD, "a head is past the limit of %d", MAX_HEAD);
  require(call, values_width(scan) % scan->norm_width == 0, "norm_width must divide the values");
}

static size_t blocks_of_head(const Scan *scan) { return divide_up(scan->value_size, STATE_COLUMNS); }
static size_t block_floats(const Scan *scan) { return scan->key_size * STATE_COLUMNS; }
static size_t state_floats(const Scan *scan) { return scan->heads * blocks_of_head(scan) * block_floats(scan); }

static float *new_row(const Job *job, size_t row, Scratch scratch) {
  return (float *)scratch.shared + row * prepared_width(&job->scan);
}

static float *kept_row(const Job *job, size_t slot, size_t position) {
  return place_in(&job->place, slot) + state_floats(&job->scan) + position % job->place.capacity * prepared_width(&job->scan);
}

static void prepare_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  for (size_t row = first; row < end; row++) job->kernels->prepare_scan(&job->scan, row, new_row(job, row, scratch));
}

static void scan_block(const Job *job, Run run, size_t block, Scratch scratch) {
  const Scan *scan = &job->scan;
  const size_t head = block / blocks_of_head(scan), column = block % blocks_of_head(scan) * STATE_COLUMNS;
  const size_t before = (size_t)job->committed[run.slot].before, after = (size_t)job->committed[run.slot].after;
  _Alignas(64) float copy[MAX_HEAD * STATE_COLUMNS];
  float *state = place_in(&job->place, run.slot) + block * block_floats(scan);
  if (!before) memset(state, 0, block_floats(scan) * sizeof(float));
  for (size_t position = before; position < run.start + run.rows; position++) {
    if (position == after) state = memcpy(copy, state, block_floats(scan) * sizeof(float));
    const bool is_new = position >= run.start;
    const size_t row = run.first_row + position - run.start;
    job->kernels->advance_scan(scan, head, column, is_new ? new_row(job, row, scratch) : kept_row(job, run.slot, position), state,
                               is_new ? scan->y + row * values_width(scan) : NULL);
  }
}

static void scan_blocks(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  const size_t each_run = job->scan.heads * blocks_of_head(&job->scan);
  for (size_t task = first; task < end; task++) scan_block(job, job->place.runs[task / each_run], task % each_run, scratch);
}

static void finish_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  for (size_t row = first; row < end; row++) {
    const int32_t slot = job->place.slots[row], position = job->place.positions[row];
    job->kernels->finish_scan(&job->scan, row);
    if (position >= job->committed[slot].after)
      memcpy(kept_row(job, (size_t)slot, (size_t)position), new_row(job, row, scratch), job->place.position_bytes);
  }
}

static void check_committed(Call *call, const Job *job) {
  const int64_t capacity = (int64_t)job->place.capacity;
  for (size_t i = 0; i < job->place.run_count && !call->fault; i++) {
    const Run run = job->place.runs[i];
    const int64_t before = job->committed[run.slot].before, after = job->committed[run.slot].after;
    const int64_t start = (int64_t)run.start, end = start + (int64_t)run.rows;
    require(call, 0 <= before && before <= start && start - before <= capacity && before <= after && after <= end && end - after <= capacity,
            "the state of slot %zu must be at most %zu positions behind its rows", run.slot, job->place.capacity);
  }
}

static void plan(Call *call, const void *settings) {
  Job job = *(const Job *)settings;
  Scan *scan = &job.scan;
  const Tensor x = shaped_input(call, X);
  const size_t rows = live_rows(call, LIVE, x.rows), width = values_width(scan);
  require(call, x.width == scan_input_width(scan), "input x is %zu wide, not %zu", x.width, scan_input_width(scan));
  scan->x = x.data;
  scan->gate = sized_input(call, GATE, x.rows * width);
  scan->rates = sized_input(call, RATES, x.rows * rates_width(scan));
  scan->step_bias = sized_input(call, STEP_BIAS, scan->heads);
  scan->log_rate = sized_input(call, LOG_RATE, scan->heads);
  scan->norm_weight = sized_input(call, NORM_WEIGHT, width);
  scan->skip = sized_input(call, SKIP, scan->heads);
  scan->y = output_like(call, 0, &x, width);
  job.place = bind_place(call, job.place_index, state_floats(scan) * sizeof(float), 0, &x, rows);
  require(call, job.place.position_bytes == prepared_width(scan) * sizeof(float), "its place must hold prepared rows");
  job.committed = sized_input(call, COMMITTED, 2 * job.place.slot_count);
  check_committed(call, &job);

  const size_t bytes = rows * job.place.position_bytes, blocks = job.place.run_count * scan->heads * blocks_of_head(scan);
  add_stage(call, (Stage){.tasks = rows, .shared_bytes = bytes, .job = &job, .run = prepare_rows}, sizeof job);
  add_stage(call, (Stage){.tasks = blocks, .job = &job, .run = scan_blocks}, sizeof job);
  add_stage(call, (Stage){.tasks = rows, .job = &job, .run = finish_rows}, sizeof job);
}

const Operator scan_operator = {"Scan", inputs, outputs, COUNT(inputs), SKIP, 2, sizeof(Job), configure, plan, NULL};
