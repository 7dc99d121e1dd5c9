/* Attention: writes each row's key and value into its slot of the cache, in place, and attends to that slot.
 * With `whole_text`, each slot's rows are all of a text, and they see one another in both directions. */
#include "operators/cache.h"

enum { PAGE_TABLE = OWN_PORTS, LIVE, ROTATION, Q_NORM_WEIGHT, Q_NORM_BIAS, K_NORM_WEIGHT, K_NORM_BIAS, V_NORM_WEIGHT, SINKS,
       DISTANCE_BIASES, GATES, TURNING, LATENTS };
static const Port inputs[] = {
    CACHE_PORTS,                     {"page_table", INT32_TENSOR},
    {"live", INT32_TENSOR},          {"rotation", FLOAT_TENSOR},    {"q_norm_weight", FLOAT_TENSOR}, {"q_norm_bias", FLOAT_TENSOR},
    {"k_norm_weight", FLOAT_TENSOR}, {"k_norm_bias", FLOAT_TENSOR}, {"v_norm_weight", FLOAT_TENSOR}, {"sinks", FLOAT_TENSOR},
    {"distance_biases", FLOAT_TENSOR}, {"gates", FLOAT_TENSOR}, {"turning", FLOAT_TENSOR},     {"latents", FLOAT_TENSOR},
};
static const Port outputs[] = {{"y", FLOAT_TENSOR}, {"cache", UINT8_TENSOR}};

enum { LATENT_MULTIPLE = 64, FEW_ROWS = 8 };

enum { SMALL_TEXT_BYTES = 1 << 19 };

/* The same queries under every cached head. */
typedef struct {
  size_t first, count;
  size_t spans_before, partials_before; /* in the tiles before it, for one cached head */
} Tile;

typedef struct {
  const Kernels *kernels;
  Attention attention;
  size_t place_index, tile_count;
  Tile *tiles;      /* with one more at the end, which holds the totals */
  bool whole_text;
  bool by_rows;     /* each text's keys and values are few, so tasks follow the rows through memory, and not a head */
  bool independent; /* no tile needs another's keys, so each task stores its own and a stage is saved */
} Job;

static void configure(Call *call, void *memory) {
  Job *job = memory;
  Attention *settings = &job->attention;
  job->kernels = call->kernels;
  job->place_index = size_attribute(call, "place", 0, 0);
  settings->heads = size_attribute(call, "heads", 1, -1);
  settings->kv_heads = size_attribute(call, "kv_heads", 1, -1);
  settings->head_size = size_attribute(call, "head_size", 1, -1);
  settings->window = size_attribute(call, "window", 0, 0);
  settings->pairs = size_attribute(call, "rotary_pairs", 0, 0);
  settings->scale = float_attribute(call, "scale", -1);
  settings->growth = float_attribute(call, "growth", 0);
  settings->growth_period = size_attribute(call, "growth_period", 1, 1);
  settings->soft_cap = float_attribute(call, "soft_cap", 0);
  settings->reads_only = size_attribute(call, "reads_only", 0, 0);
  settings->norms_all_heads = size_attribute(call, "norms_all_heads", 0, 0);
  settings->reach = size_attribute(call, "reach", 1, 1);
  job->whole_text = size_attribute(call, "whole_text", 0, 0);
  settings->q_norm = norm_attributes(call);
  require(call, settings->heads % settings->kv_heads == 0, "kv_heads must divide heads");
  require(call, settings->head_size <= MAX_HEAD, "head_size is past the limit of %d", MAX_HEAD);
  require(call, 2 * settings->pairs <= settings->head_size, "rotary_pairs is more than half of head_size");
  if ((settings->latent = size_attribute(call, "latent", 0, 0))) {
    require(call, settings->latent % LATENT_MULTIPLE == 0 && settings->latent + 2 * settings->pairs == settings->head_size,
            "latent must be a multiple of %d, and make up head_size with the rotated features", LATENT_MULTIPLE);
    require(call, settings->kv_heads == 1 && !(settings->window || settings->soft_cap || settings->reads_only || settings->norms_all_heads),
            "latent attention has one cached head of its own, and no window or soft cap");
  }
}

static void store_pages(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  const size_t pages = divide_up(job->attention.rows, PAGE);
  for (size_t task = first; task < end; task++)
    for (size_t row = task % pages * PAGE; row < smaller(job->attention.rows, (task % pages + 1) * PAGE); row++)
      job->kernels->store(&job->attention, row, task / pages);
}

static void store_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  for (size_t row = first * PAGE; row < smaller(job->attention.rows, end * PAGE); row++)
    for (size_t kv_head = 0; kv_head < job->attention.kv_heads; kv_head++) job->kernels->store(&job->attention, row, kv_head);
}

static QueryTile queries_of(const Tile *tile, size_t kv_head) { return (QueryTile){tile->first, tile->count, kv_head}; }

static QueryTile tile_task(const Job *job, size_t task) {
  if (job->by_rows) return queries_of(job->tiles + task / job->attention.kv_heads, task % job->attention.kv_heads);
  return queries_of(job->tiles + task % job->tile_count, task / job->tile_count);
}

/* Stores the tile's keys and values that lie in these spans, unless an earlier stage has. */
static void store_own(const Job *job, QueryTile tile, Spans spans) {
  if (!job->independent || job->attention.reads_only) return;
  const size_t group = group_size(&job->attention);
  for (size_t row = tile.first / group; row < (tile.first + tile.count) / group; row++)
    if ((size_t)job->attention.positions[row] / SPAN - spans.first < spans.count)
      job->kernels->store(&job->attention, row, tile.kv_head);
}

static void attend_tiles(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  for (size_t task = first; task < end; task++) {
    const QueryTile tile = tile_task(job, task);
    store_own(job, tile, spans_of(&job->attention, tile));
    job->kernels->attend(&job->attention, tile);
  }
}

static void warm_tile(const void *memory, size_t task, size_t piece) {
  const Job *job = memory;
  const QueryTile tile = tile_task(job, task);
  job->kernels->warm_cache(&job->attention, tile, spans_of(&job->attention, tile).first, piece);
}

/* Where the context is split, the shared scratch holds [kv_heads, tiles, a tile's spans, its queries] partial results. */
static float *partials_of(const Job *job, const Tile *tile, size_t kv_head, Scratch scratch) {
  const size_t before = kv_head * job->tiles[job->tile_count].partials_before + tile->partials_before;
  return (float *)scratch.shared + before * partial_floats(job->attention.head_size);
}

typedef struct {
  const Tile *tile;
  QueryTile queries;
  size_t index, span; /* among the tile's spans, and among all */
} SpanTask;

static SpanTask span_task(const Job *job, size_t task) {
  const size_t each_head = job->tiles[job->tile_count].spans_before;
  const Tile *tile = job->tiles;
  while (tile[1].spans_before <= task % each_head) tile++;
  const QueryTile queries = queries_of(tile, task / each_head);
  const size_t index = task % each_head - tile->spans_before;
  return (SpanTask){tile, queries, index, spans_of(&job->attention, queries).first + index};
}

static void attend_spans(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  for (size_t number = first; number < end; number++) {
    const SpanTask task = span_task(job, number);
    const size_t before = task.index * task.queries.count * partial_floats(job->attention.head_size);
    store_own(job, task.queries, (Spans){task.span, 1});
    job->kernels->attend_span(&job->attention, task.queries, task.span,
                              partials_of(job, task.tile, task.queries.kv_head, scratch) + before);
  }
}

static void warm_span(const void *memory, size_t number, size_t piece) {
  const Job *job = memory;
  const SpanTask task = span_task(job, number);
  job->kernels->warm_cache(&job->attention, task.queries, task.span, piece);
}

/* A task for each query of each cached head. */
static void merge_spans(const void *memory, size_t first, size_t end, Scratch scratch) {
  const Job *job = memory;
  const size_t each_head = job->attention.rows * group_size(&job->attention);
  for (size_t task = first; task < end; task++) {
    const size_t kv_head = task / each_head, query = task % each_head;
    const Tile *tile = job->tiles;
    while (tile->first + tile->count <= query) tile++;
    job->kernels->merge_spans(&job->attention, queries_of(tile, kv_head), query - tile->first,
                              partials_of(job, tile, kv_head, scratch));
  }
}

static void add_tile(Job *job, size_t first, size_t count) {
  Tile *tile = job->tiles + job->tile_count++;
  tile->first = first;
  tile->count = count;
  const size_t spans = spans_of(&job->attention, queries_of(tile, 0)).count;
  tile[1].spans_before = tile->spans_before + spans;
  tile[1].partials_before = tile->partials_before + spans * count;
}

/* Cuts each run of consecutive positions in one slot into tiles of queries. */
static void plan_tiles(Job *job, const Place *place) {
  const size_t group = group_size(&job->attention);
  job->independent = true;
  for (const Run *run = place->runs; run < place->runs + place->run_count; run++) {
    const size_t end = (run->first_row + run->rows) * group;
    for (size_t first = run->first_row * group; first < end; first += TILE_QUERIES)
      add_tile(job, first, smaller(TILE_QUERIES, end - first));
    job->independent &= run->rows * group <= TILE_QUERIES;
  }
}

static void add_stages(Call *call, const Job *job) {
  const size_t kv_heads = job->attention.kv_heads;
  const size_t stores = job->independent || job->attention.reads_only ? 0 : kv_heads * divide_up(job->attention.rows, PAGE);
  if (job->by_rows)
    add_stage(call, (Stage){.tasks = stores / kv_heads, .job = job, .run = store_rows}, sizeof *job);
  else
    add_stage(call, (Stage){.tasks = stores, .job = job, .run = store_pages}, sizeof *job);
  const Tile *totals = job->tiles + job->tile_count;
  const size_t tiles = kv_heads * job->tile_count, spans = kv_heads * totals->spans_before;
  /* With one tile for each slot, or a few drafted rows, the partial results are small beside the cache. A long chunk has many tiles anyway. */
  const bool is_narrow = job->independent || job->attention.rows <= FEW_ROWS;
  if (!is_narrow || !stillshape_splits_context(tiles, spans, call->threads)) {
    add_stage(call, (Stage){.tasks = tiles, .job = job, .run = attend_tiles, .warm = warm_tile}, sizeof *job);
    return;
  }
  const size_t bytes = kv_heads * totals->partials_before * partial_floats(job->attention.head_size) * sizeof(float);
  const Stage each_span = {.tasks = spans, .shared_bytes = bytes, .job = job, .run = attend_spans, .warm = warm_span};
  add_stage(call, each_span, sizeof *job);
  add_stage(call, (Stage){.tasks = job->attention.rows * job->attention.heads, .job = job, .run = merge_spans}, sizeof *job);
}

static bool is_in_pool(const Attention *attention, Run run) {
  const size_t end = divide_up(run.start + run.rows, PAGE);
  if (end > attention->table_width) return false;
  const int32_t *table = attention->page_table + run.slot * attention->table_width;
  uint32_t last = 0;
  for (size_t i = 0; i < end; i++) last = (uint32_t)table[i] > last ? (uint32_t)table[i] : last;
  return last < attention->capacity / PAGE;
}

/* In a ring, no new key may share a page with one that the run's first row still sees. */
static bool is_in_ring(const Attention *attention, Run run) {
  const size_t capacity = attention->capacity;
  return attention->window && capacity % SPAN == 0 && attention->window + run.rows + PAGE <= capacity;
}

static void use_place(Call *call, Attention *attention, const Place *place, const Tensor *table) {
  const size_t kv_heads = attention->kv_heads, capacity = place->capacity;
  static const CacheType types[] = {FLOAT_CACHE, INT16_CACHE, INT8_CACHE};
  for (size_t i = 0; i < COUNT(types) - (attention->latent != 0); i++)
    if (place->position_bytes == kv_heads * cached_bytes(attention, types[i])) attention->cache_type = types[i];
  require(call, capacity % PAGE == 0 && place->position_bytes == kv_heads * cached_bytes(attention, attention->cache_type),
          "its place must have a multiple of %d positions, each with every head's key and value", PAGE);
  attention->cache = place->data;
  attention->slot_bytes = place->slot_bytes;
  attention->capacity = capacity;
  attention->positions = place->positions;
  attention->slots = place->slots;
  attention->page_table = place->slot_bytes ? NULL : table->data;
  attention->table_width = table->width;
  for (size_t i = 0; i < place->run_count && !call->fault; i++) {
    const Run run = place->runs[i];
    const bool fits = attention->page_table ? is_in_pool(attention, run) : is_in_ring(attention, run);
    require(call, fits, "position %zu is outside the cache", run.start + run.rows - 1);
  }
}

static void bind_texts(Call *call, Job *job, const Place *place) {
  Attention *attention = &job->attention;
  attention->distance_biases = sized_input(call, DISTANCE_BIASES, attention->heads * (2 * attention->reach - 1));
  int32_t *lengths = job->whole_text ? call_memory(call, attention->rows * sizeof *lengths) : NULL;
  job->by_rows = job->whole_text;
  for (const Run *run = place->runs; run < place->runs + place->run_count; run++) {
    job->by_rows &= run->rows * place->position_bytes <= SMALL_TEXT_BYTES;
    require(call, !attention->distance_biases || run->start + run->rows <= attention->reach, "position %zu has no distance biases",
            run->start + run->rows - 1);
    require(call, !job->whole_text || (!run->start && attention->page_table), "a whole text starts at position 0, in a pool");
    for (size_t i = 0; lengths && i < run->rows; i++) lengths[run->first_row + i] = (int32_t)run->rows;
  }
  attention->lengths = lengths;
}

static void bind_norms(Call *call, Attention *attention) {
  const size_t size = attention->head_size;
  const Norm norm = attention->q_norm;
  const bool all = attention->norms_all_heads;
  if (attention->latent) {
    attention->q_norm = (Norm){0};
    attention->k_norm = norm_inputs(call, norm, K_NORM_WEIGHT, attention->latent);
    return;
  }
  attention->q_norm = norm_inputs(call, norm, Q_NORM_WEIGHT, all ? attention->heads * size : size);
  if (attention->reads_only) return;
  attention->k_norm = norm_inputs(call, norm, K_NORM_WEIGHT, all ? attention->kv_heads * size : size);
  attention->v_norm = (Norm){norm.kind, norm.epsilon, sized_input(call, V_NORM_WEIGHT, size), NULL};
}

static void plan(Call *call, const void *settings) {
  Job job = *(const Job *)settings;
  Attention *attention = &job.attention;
  const Tensor x = shaped_input(call, X);
  const size_t width = attention->latent ? attention->heads * attention->latent : projected_heads(attention) * attention->head_size;
  require(call, x.width == width, "input x is %zu wide, not %zu", x.width, width);
  attention->rows = live_rows(call, LIVE, x.rows);
  attention->qkv = x.data;
  attention->rotation = sized_input(call, ROTATION, x.rows * 2 * attention->pairs);
  require(call, attention->rotation || !attention->pairs, "input rotation is missing");
  attention->sinks = sized_input(call, SINKS, attention->heads);
  attention->gates = sized_input(call, GATES, x.rows * attention->heads);
  attention->turning = sized_input(call, TURNING, x.rows * attention->heads * 2 * attention->pairs);
  attention->latents = sized_input(call, LATENTS, x.rows * attention->head_size);
  require(call, !attention->latent || (attention->turning && attention->latents), "input turning or latents is missing");
  bind_norms(call, attention);
  attention->y = output_like(call, 0, &x, attention->heads * value_size(attention));
  const Tensor table = shaped_input(call, PAGE_TABLE);
  const Place place = bind_place(call, job.place_index, 0, table.rows, &x, attention->rows);
  use_place(call, attention, &place, &table);
  if (call->fault || !attention->rows) return;
  bind_texts(call, &job, &place);

  const size_t most_tiles = attention->rows * divide_up(group_size(attention), TILE_QUERIES);
  job.tiles = call_memory(call, (most_tiles + 1) * sizeof *job.tiles);
  if (!job.tiles) return;
  plan_tiles(&job, &place);
  add_stages(call, &job);
}

const Operator attention_operator = {"Attention", inputs, outputs, COUNT(inputs), LIVE, 2, sizeof(Job), configure, plan, NULL};
