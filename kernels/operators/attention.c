/* Attention: writes each row's key and value into its slot of the cache, in place, and attends to that slot. */
#include "operators/operator.h"

enum { QKV, POSITIONS, SLOTS, CACHE, LIVE, ROTATION, Q_NORM_WEIGHT, Q_NORM_BIAS, K_NORM_WEIGHT, K_NORM_BIAS };
static const Port inputs[] = {
    {"qkv", FLOAT_TENSOR},           {"positions", INT32_TENSOR},   {"slots", INT32_TENSOR},
    {"cache", UINT8_TENSOR},         {"live", INT32_TENSOR},        {"rotation", FLOAT_TENSOR},
    {"q_norm_weight", FLOAT_TENSOR}, {"q_norm_bias", FLOAT_TENSOR}, {"k_norm_weight", FLOAT_TENSOR},
    {"k_norm_bias", FLOAT_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}, {"cache", UINT8_TENSOR}};

typedef struct {
  size_t first, count;
} Queries;

typedef struct {
  const Kernels *kernels;
  Attention attention;
  size_t layer, rows, tile_count;
  Queries *tiles;
  bool independent; /* no tile needs another's keys, so each task stores its own and a stage is saved */
} Job;

static void configure(Call *call, void *memory) {
  Job *job = memory;
  Attention *settings = &job->attention;
  job->kernels = call->kernels;
  job->layer = size_attribute(call, "layer", 0, 0);
  settings->heads = size_attribute(call, "heads", 1, -1);
  settings->kv_heads = size_attribute(call, "kv_heads", 1, -1);
  settings->head_size = size_attribute(call, "head_size", 1, -1);
  settings->window = size_attribute(call, "window", 0, 0);
  settings->pairs = size_attribute(call, "rotary_pairs", 0, 0);
  settings->scale = float_attribute(call, "scale", -1);
  settings->q_norm = settings->k_norm = norm_attributes(call);
  require(call, settings->heads % settings->kv_heads == 0, "kv_heads must divide heads");
  require(call, settings->head_size <= MAX_HEAD, "head_size is past the limit of %d", MAX_HEAD);
  require(call, 2 * settings->pairs <= settings->head_size, "rotary_pairs is more than half of head_size");
}

static void store_pages(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  const size_t pages = divide_up(job->rows, PAGE);
  for (size_t task = first; task < end; task++)
    for (size_t row = task % pages * PAGE; row < smaller(job->rows, (task % pages + 1) * PAGE); row++)
      job->kernels->store(&job->attention, row, task / pages);
}

static void attend_tiles(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  const size_t group = job->attention.heads / job->attention.kv_heads;
  for (size_t task = first; task < end; task++) {
    const size_t kv_head = task / job->tile_count;
    const Queries tile = job->tiles[task % job->tile_count];
    for (size_t query = 0; job->independent && query < tile.count; query += group)
      job->kernels->store(&job->attention, (tile.first + query) / group, kv_head);
    job->kernels->attend(&job->attention, tile.first, tile.count, kv_head);
  }
}

static void warm(const void *memory, size_t task, size_t piece) {
  const Job *job = memory;
  const size_t group = job->attention.heads / job->attention.kv_heads;
  job->kernels->warm_cache(&job->attention, job->tiles[task % job->tile_count].first / group, task / job->tile_count, piece);
}

/* Cuts each run of consecutive positions in one slot into tiles of queries. */
static void plan_tiles(Call *call, Job *job) {
  const int32_t *slots = job->attention.slots, *positions = job->attention.positions;
  const size_t group = job->attention.heads / job->attention.kv_heads;
  job->independent = true;
  for (size_t start = 0, end; start < job->rows; start = end) {
    for (end = start + 1; end < job->rows && slots[end] == slots[start] && positions[end] == positions[end - 1] + 1;) end++;
    for (size_t earlier = 0; earlier < job->tile_count; earlier++)
      require(call, slots[job->tiles[earlier].first / group] != slots[start],
              "the rows of slot %d must be adjacent and have consecutive positions", slots[start]);
    for (size_t first = start * group; first < end * group; first += TILE_QUERIES)
      job->tiles[job->tile_count++] = (Queries){first, smaller(TILE_QUERIES, end * group - first)};
    job->independent &= (end - start) * group <= TILE_QUERIES;
  }
}

static void bind_cache(Call *call, Job *job) {
  Attention *attention = &job->attention;
  const Tensor cache = shaped_input(call, CACHE);
  attention->quantized_cache = cache.width == position_bytes(attention->head_size, true);
  if (!require(call,
               cache.rank == 5 && (size_t)cache.shape[0] > job->layer && (size_t)cache.shape[2] == attention->kv_heads &&
                   cache.shape[3] % PAGE == 0 && cache.width == position_bytes(attention->head_size, attention->quantized_cache),
               "the cache must be [layers, slots, kv_heads, a multiple of %d positions, bytes a position]", PAGE))
    return;
  attention->cache = (uint8_t *)cache.data + cache.rows / (size_t)cache.shape[0] * job->layer * cache.width;
  attention->capacity = (size_t)cache.shape[3];
  const void *updated = output_like(call, 1, &cache, cache.width);
  require(call, updated == cache.data, "the cache's input and output must be bound to one buffer");
  for (size_t row = 0; row < job->rows && !call->fault; row++) {
    const int32_t slot = attention->slots[row], position = attention->positions[row];
    require(call, slot >= 0 && slot < cache.shape[1], "slot %d is outside the cache", slot);
    require(call, position >= 0 && position < cache.shape[3], "position %d is outside the cache", position);
  }
}

static void plan(Call *call, const void *settings) {
  Job job = *(const Job *)settings;
  Attention *attention = &job.attention;
  const Tensor qkv = shaped_input(call, QKV);
  const size_t size = attention->head_size, width = (attention->heads + 2 * attention->kv_heads) * size;
  require(call, qkv.width == width, "input qkv is %zu wide, not %zu", qkv.width, width);
  job.rows = live_rows(call, LIVE, qkv.rows);
  attention->qkv = qkv.data;
  attention->positions = sized_input(call, POSITIONS, qkv.rows);
  attention->slots = sized_input(call, SLOTS, qkv.rows);
  attention->rotation = sized_input(call, ROTATION, qkv.rows * 2 * attention->pairs);
  require(call, attention->rotation || !attention->pairs, "input rotation is missing");
  attention->q_norm = norm_inputs(call, attention->q_norm, Q_NORM_WEIGHT, size);
  attention->k_norm = norm_inputs(call, attention->k_norm, K_NORM_WEIGHT, size);
  attention->y = output_like(call, 0, &qkv, attention->heads * size);
  bind_cache(call, &job);
  if (call->fault || !job.rows) return;

  job.tiles = call_memory(call, job.rows * divide_up(attention->heads / attention->kv_heads, TILE_QUERIES) * sizeof *job.tiles);
  if (!job.tiles) return;
  plan_tiles(call, &job);
  const size_t stores = job.independent ? 0 : attention->kv_heads * divide_up(job.rows, PAGE);
  add_stage(call, (Stage){.tasks = stores, .job = &job, .run = store_pages}, sizeof job);
  const size_t tasks = attention->kv_heads * job.tile_count;
  add_stage(call, (Stage){.tasks = tasks, .job = &job, .run = attend_tiles, .warm = warm}, sizeof job);
}

const Operator attention_operator = {"Attention", inputs, outputs, COUNT(inputs), LIVE, 2, sizeof(Job), configure, plan, NULL};
