/* The arithmetic, as each instruction set provides it. Nothing here checks its arguments: the operators do.
 *
 * The invariant of every kernel: a row's result is bit-identical whichever rows share its tile, task or thread. */
#pragma once

#include <stdatomic.h>

#include "encodings.h"

typedef struct {
  const uint8_t *data;
  size_t bytes;
  const Encoding *encoding;
  const float *bias; /* [outputs], or NULL */
} Matrix;

/* ---- Norms and linear layers */

typedef enum { NO_NORM, LAYER_NORM, RMS_NORM } NormKind;
/* The last two have a limit. SOFT_CAP is limit * tanh(x / limit). CLAMPED_SWIGLU is for a gate g and its matrix's u:
 * QUICK_GELU(min(g, limit)) * (1 + u clamped to the limit on both sides). */
typedef enum { IDENTITY, GELU, GELU_TANH, QUICK_GELU, RELU, RELU2, SILU, SIGMOID, SOFT_CAP, CLAMPED_SWIGLU } Activation;

typedef struct {
  NormKind kind;
  float epsilon;
  const float *weight, *bias; /* bias may be NULL */
} Norm;

/* BLOCK inputs, rounded for the weights of one layout. Each of the weights' steps has a correction, which starts its dot
 * product so as to take away value_offset: see dot_start. If they have minima, each one's sum of inputs follows. */
typedef struct {
  int8_t codes[BLOCK];
  float scale;
  union {
    int32_t correction;
    float sum;
  } extras[];
} InputBlock;

INLINE size_t input_bytes(Layout layout) {
  return sizeof(InputBlock) + sizeof(float) * (size_t)steps_in_block(layout) * (has_minima(layout) ? 2 : 1);
}

INLINE InputBlock *input_at(const void *blocks, size_t index, Layout layout) {
  return (InputBlock *)((const uint8_t *)blocks + index * input_bytes(layout));
}

/* Whether the same prepared inputs serve both. */
INLINE bool reads_same_inputs(Layout a, Layout b) {
  if (!is_quantized(a) || !is_quantized(b)) return is_quantized(a) == is_quantized(b);
  return value_offset(a) == value_offset(b) && TRAITS[a].short_sums == TRAITS[b].short_sums &&
         steps_in_block(a) == steps_in_block(b) && has_minima(a) == has_minima(b);
}

/* A product is strips * bands tasks: band task / strips of its rows, times strip task % strips of its panels.
 * In that order a thread keeps the same rows from layer to layer, and they stay in its own cache. */
enum { MOST_BAND_ROWS = 132 };
typedef struct {
  size_t strips, strip_panels, bands, band_rows;
} LinearSplit;

/* y = times * v + residual, where v is activation(x' matrix) or activation(x' gate) * (x' matrix), and x' = norm(x).
 * Weight [n, k] is its stored value * column_scale[k] + column_offset[k]. With column_order, that is for x'[order[k]]. */
typedef struct {
  size_t rows, inputs, outputs;
  size_t stride; /* of the rows of y, residual and times: more than `outputs` where this is one part of a matrix */
  const float *x, *residual, *column_scale, *column_offset, *column_order;
  const uint32_t *picked; /* [rows]: which rows of x, or NULL for the first ones */
  const float *times;     /* like y, or NULL */
  bool times_by_row;      /* it has just one number for each row */
  Norm norm;
  Matrix matrix, gate; /* gate.data may be NULL */
  Activation activation;
  float limit;
  float *y;
  LinearSplit split;
  void *prepared; /* x': [bands, blocks, a band's rows] of InputBlock, or [rows, inputs] of float. See gate_inputs */
  float *shifts;  /* [rows]: norm(x) . column_offset */
  atomic_bool *damaged; /* set if a sparse matrix's offsets and masks disagree */
} Linear;

INLINE size_t row_input_bytes(const Linear *job, const Matrix *matrix) {
  const Layout layout = matrix->encoding->layout;
  return is_quantized(layout) ? divide_up(job->inputs, BLOCK) * input_bytes(layout) : job->inputs * sizeof(float);
}

INLINE bool gate_has_own_inputs(const Linear *job) {
  return job->gate.data && !reads_same_inputs(job->gate.encoding->layout, job->matrix.encoding->layout);
}

/* Its own follow those of the matrix. */
INLINE void *gate_inputs(const Linear *job) {
  return (uint8_t *)job->prepared + (gate_has_own_inputs(job) ? job->rows * row_input_bytes(job, &job->matrix) : 0);
}

/* Of one row. */
INLINE size_t prepared_bytes(const Linear *job) {
  return row_input_bytes(job, &job->matrix) + (gate_has_own_inputs(job) ? row_input_bytes(job, &job->gate) : 0);
}

typedef struct {
  size_t first, rows;
} Band;

INLINE Band band_of(const Linear *job, size_t index) {
  const size_t first = index * job->split.band_rows;
  return (Band){first, smaller(job->split.band_rows, job->rows - first)};
}

/* ---- Attention
 *
 * One head of one slot's cache is a list of pages, each of 16 positions. A float page holds keys [padded head, 16], then
 * values [16, padded head]. An int16 page keeps together each two numbers whose products add up: keys [padded head / 2,
 * 16, 2], then values [8, padded head, 2], then 16 float scales for the keys and 16 for the values.
 * An int8 page is the same, but for its keys, which are unsigned and in fours: [key_features / 4, 16, 4]. Its keys and values
 * are stored after a Hadamard transform, which spreads an outlying feature over all the others.
 * A latent page has no values, since they are a part of its keys. It is never int8.
 * The pages lie in a pool, where a table says. With a window they may instead be a ring of whole spans, in each slot. */

enum { PAGE = 16, SPAN = 128, MAX_HEAD = 576, TILE_QUERIES = 24 };
typedef enum { FLOAT_CACHE, INT16_CACHE, INT8_CACHE } CacheType;

typedef struct {
  size_t rows, heads, kv_heads, head_size, window, pairs, capacity;
  float scale;
  float growth; /* the scale is multiplied by 1 + growth * ln(1 + whole periods before the position) */
  size_t growth_period;
  float soft_cap; /* of the scores, or 0 */
  CacheType cache_type;
  bool reads_only;        /* x has only queries: an earlier operator has stored the keys and values */
  bool norms_all_heads;   /* q_norm spans all of a row's query heads, and k_norm all its key heads */
  Norm q_norm, k_norm, v_norm;
  const int32_t *lengths; /* [rows], or NULL. Of each row's text, all of which it sees. A window then lies on both sides */
  const float *distance_biases; /* [heads, 2 reach - 1], or NULL: added to a score, by key - query + reach - 1 */
  size_t reach;
  const float *sinks;    /* [heads], or NULL: one more score, whose value is zero */
  const float *qkv;      /* [rows, (heads + 2 kv_heads) head_size] */
  const float *rotation; /* [rows, 2 pairs]: cosines, then sines */
  const int32_t *positions, *slots;
  uint8_t *cache;            /* [slots, kv_heads, capacity positions], with one slot for a pool */
  const int32_t *page_table; /* [slots, table_width], or NULL for a ring */
  size_t slot_bytes, table_width;
  const float *gates; /* [rows, heads], or NULL: each multiplies a head's result */
  /* With a latent, there is one cached head: 2 pairs rotated features, and then so many, which k_norm norms and which are its
   * value too. `qkv` is then [rows, heads latent], and holds the queries without their rotated features. */
  size_t latent;
  const float *turning; /* [rows, heads 2 pairs]: those */
  const float *latents; /* [rows, head_size] */
  float *y;             /* [rows, heads value_size] */
} Attention;

INLINE size_t padded_head(size_t head_size) { return divide_up(head_size, 16) * 16; }

INLINE size_t key_features(size_t head_size, CacheType type) {
  return type == INT8_CACHE ? divide_up(head_size, BLOCK) * BLOCK : padded_head(head_size);
}

INLINE size_t feature_bytes(CacheType type) {
  switch (type) {
    case FLOAT_CACHE: return 4;
    case INT16_CACHE: return 2;
    case INT8_CACHE: return 1;
  }
  __builtin_unreachable();
}

/* For one size of head, no two types have the same. */
INLINE size_t position_bytes(size_t head_size, CacheType type) {
  return (key_features(head_size, type) + padded_head(head_size)) * feature_bytes(type) + (type == FLOAT_CACHE ? 0 : 2 * sizeof(float));
}

INLINE size_t cached_bytes(const Attention *job, CacheType type) {
  return position_bytes(job->head_size, type) - (job->latent ? padded_head(job->head_size) * feature_bytes(type) : 0);
}

INLINE size_t value_size(const Attention *job) { return job->latent ? job->latent : job->head_size; }
INLINE size_t projected_heads(const Attention *job) { return job->heads + (job->reads_only ? 0 : 2 * job->kv_heads); }
INLINE size_t group_size(const Attention *job) { return job->heads == job->kv_heads ? 1 : job->heads / job->kv_heads; }
/* With small heads these divisions would show. */
INLINE size_t row_of(const Attention *job, size_t query) { return job->heads == job->kv_heads ? query : query / group_size(job); }

INLINE size_t first_visible(const Attention *job, size_t position) {
  return job->window && position >= job->window ? position - job->window + 1 : 0;
}

INLINE size_t last_visible(const Attention *job, size_t row) {
  const size_t position = (size_t)job->positions[row];
  if (!job->lengths) return position;
  return smaller((size_t)job->lengths[row], job->window ? position + job->window : SIZE_MAX) - 1;
}

/* Queries are numbered row * group size + head in the group. A tile's share a slot, and have consecutive positions. */
typedef struct {
  size_t first, count, kv_head;
} QueryTile;

/* Span n is the SPAN positions from n * SPAN on. */
typedef struct {
  size_t first, count;
} Spans;

INLINE Spans spans_of(const Attention *job, QueryTile tile) {
  const size_t first = first_visible(job, (size_t)job->positions[tile.first / group_size(job)]) / SPAN;
  return (Spans){first, last_visible(job, (tile.first + tile.count - 1) / group_size(job)) / SPAN + 1 - first};
}

/* A query's partial result is floats: its top score, the total of e^(score - top), and the values summed by those. */
enum { PARTIAL_TOP, PARTIAL_TOTAL, PARTIAL_SUMS = 16 };
INLINE size_t partial_floats(size_t head_size) { return PARTIAL_SUMS + padded_head(head_size); }

/* ---- Short convolutions and scans */

enum { MOST_TAPS = 16 };

/* y = activation(bias + the sum over ages of weight[age] * the input so many positions back) */
typedef struct {
  size_t taps;
  const float *weight, *bias; /* [taps, width]; bias may be NULL */
  Activation activation;
} Convolution;

/* Each head has a state S [key_size, value_size], which a token's query q, key k and value v move on:
 *
 *   step = softplus(rate + step_bias)    decay = e^(-step * e^log_rate)    S = decay * S + k u^T    result = S^T q + skip * v
 *
 * Mamba-2 has u = step * v, and norms its result after the gate. The delta rule has keys and queries of length 1 and
 * key_size^-0.5, u = sigmoid(its second rate) * (v - decay * S^T k), and norms its result before the gate.
 * The columns of S do not depend on one another, so it is kept and run in blocks of [key_size, STATE_COLUMNS]. */
typedef enum { DELTA_RULE, MAMBA_2 } ScanRule;
enum { STATE_COLUMNS = 32 };

typedef struct {
  ScanRule rule;
  size_t heads, key_heads, key_size, value_size, norm_width;
  float epsilon;
  const float *x;                          /* [rows, scan_input_width]: queries, keys, values */
  const float *gate, *rates;               /* [rows, values_width], [rows, rates_width] */
  const float *step_bias, *log_rate, *skip; /* [heads]; skip may be NULL */
  const float *norm_weight;                /* [values_width] */
  float *y;                                /* [rows, values_width] */
} Scan;

INLINE size_t values_width(const Scan *job) { return job->heads * job->value_size; }
INLINE size_t rates_width(const Scan *job) { return job->rule == DELTA_RULE ? 2 * job->heads : job->heads; }
INLINE size_t scan_input_width(const Scan *job) { return 2 * job->key_heads * job->key_size + values_width(job); }
/* A prepared row is all that the state needs of a token: q, k and v, each head's decay, and what multiplies each u. */
INLINE size_t prepared_width(const Scan *job) { return scan_input_width(job) + 2 * job->heads; }

/* ---- Conversion */

typedef struct {
  const Encoding *encoding;
  const double *peak_codes; /* onto which a block's largest weight is tried. For a table, one value around which it is */
  size_t peak_count;
  const float *costs; /* of a squared error in each column, or NULL if they are all the same */
} ScaleSearch;

/* Rounding a few whole blocks of columns in turn, while later ones make up for each error. Matrices are transposed. */
enum { MOST_SWEPT_COLUMNS = 128 };
typedef struct {
  size_t columns, outputs;
  size_t step_columns;     /* that share a step: one block or two */
  const float *weights;    /* [columns, outputs]. A zero stays zero */
  const float *moves;      /* [columns, columns]: the share of column j's error that a later column k takes on, at [j, k] */
  const float *row_scales; /* [outputs], or NULL if the encoding has none */
  float *errors;           /* [columns, outputs]: what earlier columns pass on, and afterwards weight less rounded weight */
  int8_t *codes;           /* [columns, outputs] */
  float *scales;           /* [steps, outputs]: as the encoding stores them */
} Sweep;

/* ---- One instruction set */

typedef struct {
  const char *name;
  size_t (*widest_strip)(const Linear *); /* in panels */
  void (*normalize)(const Norm *, const float *x, float *y, size_t width);
  void (*prepare)(const Linear *, size_t row);
  void (*multiply)(const Linear *, size_t first_task, size_t end_task);
  void (*decode_row)(const Matrix *, size_t row, size_t inputs, float *y); /* of a matrix that has no bitmask */
  void (*store)(const Attention *, size_t row, size_t kv_head);
  void (*attend)(const Attention *, QueryTile);
  /* The same in two steps: one span's partials[queries], and then one query's result from all partials[spans, queries]. */
  void (*attend_span)(const Attention *, QueryTile, size_t span, float *partials);
  void (*merge_spans)(const Attention *, QueryTile, size_t query_in_tile, const float *partials);
  /* These prefetch one piece, of a few kilobytes, of what `multiply` reads from a task on, and of a head from a span on. */
  void (*warm_weights)(const Linear *, size_t task, size_t piece);
  void (*warm_cache)(const Attention *, QueryTile, size_t span, size_t piece);
  void (*add_scaled)(float *y, const float *x, float scale, size_t width);
  /* `count` channels of one row, from `first` on. seen[age] is a whole row of input, or NULL before the sequence's start. */
  void (*convolve)(const Convolution *, const float *const seen[], size_t width, size_t first, size_t count, float *y);
  void (*prepare_scan)(const Scan *, size_t row, float *prepared);
  /* One block of the state takes one token. Its results go into the row y, unless that is NULL. */
  void (*advance_scan)(const Scan *, size_t head, size_t column, const float *prepared, float *state, float *y);
  void (*finish_scan)(const Scan *, size_t row);
  uint32_t (*read_memory)(const uint8_t *data, size_t bytes, size_t streams, bool prefetching);
  /* weights and codes are [rows, blocks, BLOCK]. A block that is not finite gets NaN for its scale. */
  void (*search_scales)(const float *weights, size_t rows, size_t blocks, size_t step_columns, const ScaleSearch *, float *scales);
  void (*round_weights)(const float *weights, size_t blocks, int bits, const float *scales, int8_t *codes);
  /* Both in one pass, for weights[rows, blocks, BLOCK] over their columns' scales, into panels. It gives the count of
   * weights that are zero, or -1 if float16 cannot hold a scale. */
  ptrdiff_t (*pack_int8)(const float *weights, size_t rows, size_t blocks, const float *column_scale, const ScaleSearch *, uint8_t *panels);
  /* The same shapes, for an encoding with row scales whose headers are nibbles. The search must have costs. */
  void (*round_to_table)(const float *weights, size_t rows, size_t blocks, const ScaleSearch *, const float *row_scales,
                         uint8_t *multipliers, int8_t *codes);
  void (*sweep_columns)(const Sweep *, const ScaleSearch *);
} Kernels;

extern const Kernels avx512_vbmi2_kernels, avx512_kernels, avx512bw_kernels, avx_vnni_kernels, avx2_kernels, neon_i8mm_kernels,
    neon_kernels, portable_kernels;

/* The set that STILLSHAPE_ISA names, or else the best here. NULL if this processor cannot run the named one. */
const Kernels *choose_kernels(void);
const Kernels *fastest_kernels(void);

/* ---- Cutting work into tasks */

/* These are exported for benchmarks/scaling.py. */
EXPORT LinearSplit stillshape_split_linear(size_t rows, size_t outputs, size_t widest_strip, size_t threads);
/* Whether each span gets a task of its own, given the counts of tiles and of their spans over all cached heads. */
EXPORT bool stillshape_splits_context(size_t tiles, size_t spans, size_t threads);
