/* The arithmetic, as each instruction set provides it. Nothing here checks its arguments: the operators do.
 *
 * The invariant of every kernel: a row's result is bit-identical whichever rows share its tile, task or thread. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#ifndef INLINE /* sanitized builds override this and UNROLL, or they take many minutes */
#define INLINE static inline __attribute__((always_inline))
#endif

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t larger(size_t a, size_t b) { return a > b ? a : b; }
INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

/* ---- Matrices. docs/model-format.md gives the layouts. */

enum { PANEL = 16, BLOCK = 32, SCALE_BYTES = 2 * PANEL };
typedef enum { FLOAT32, FLOAT16, INT8, INT6, INT5, INT4, SPARSE_INT8, SPARSE_INT4 } Encoding;

/* A sparse matrix ends with this many spare bytes, so that a block which starts inside it can be read whole. */
enum { SPARSE_SLACK = 704 };

typedef struct {
  const uint8_t *data;
  size_t bytes;
  Encoding encoding;
  const float *bias; /* [outputs], or NULL */
} Matrix;

INLINE bool is_quantized(Encoding encoding) { return encoding >= INT8; }
INLINE bool is_sparse(Encoding encoding) { return encoding >= SPARSE_INT8; }

INLINE int code_bits(Encoding encoding) {
  return encoding == INT4 || encoding == SPARSE_INT4 ? 4 : encoding == INT5 ? 5 : encoding == INT6 ? 6 : 8;
}

/* For codes of 8 or 4 bits: the size of a sparse block's mask, and the byte that it leaves out. */
INLINE size_t mask_bytes(int bits) { return PANEL * BLOCK / 64 * (size_t)bits; }
INLINE uint8_t zero_byte(int bits) { return bits == 4 ? 0x88 : 0x80; }

/* These two are the sizes when dense. */
INLINE size_t block_bytes(Encoding encoding) { return SCALE_BYTES + PANEL * BLOCK * code_bits(encoding) / 8; }

INLINE size_t panel_bytes(Encoding encoding, size_t inputs) {
  if (is_quantized(encoding)) return divide_up(inputs, BLOCK) * block_bytes(encoding);
  return inputs * PANEL * (encoding == FLOAT32 ? 4 : 2);
}

/* ---- Norms and linear layers */

typedef enum { NO_NORM, LAYER_NORM, RMS_NORM } NormKind;
typedef enum { IDENTITY, GELU, GELU_TANH, QUICK_GELU, RELU, RELU2, SILU } Activation;

typedef struct {
  NormKind kind;
  float epsilon;
  const float *weight, *bias; /* bias may be NULL */
} Norm;

typedef struct {
  int8_t codes[BLOCK];
  float scale;
  int32_t correction; /* added to the dot product, to take away the offset of the weights' codes */
} InputBlock;

/* y = activation(x' matrix) + residual, or activation(x' gate) * (x' matrix) + residual, where x' = norm(x).
 * Weight [n, k] is its stored value * column_scale[k] + column_offset[k]. */
typedef struct {
  size_t rows, inputs, outputs;
  const float *x, *residual, *column_scale, *column_offset;
  Norm norm;
  Matrix matrix, gate; /* gate.data may be NULL; otherwise both have the same number of bits */
  Activation activation;
  float *y;
  void *prepared; /* x': [rows, blocks] of InputBlock, or [rows, inputs] of float */
  float *shifts;  /* [rows]: norm(x) . column_offset */
  atomic_bool *damaged; /* set if a sparse matrix's offsets and masks disagree */
} Linear;

/* ---- Attention
 *
 * One head of one slot's cache is a list of pages. A page holds 16 positions: keys [padded head, 16], then values
 * [16, padded head]. These are float, or int16 followed by 16 float scales for keys and 16 for values. */

enum { PAGE = 16, MAX_HEAD = 512, TILE_QUERIES = 24 };

typedef struct {
  size_t heads, kv_heads, head_size, window, pairs, capacity;
  float scale;
  bool quantized_cache;
  Norm q_norm, k_norm;
  const float *qkv;      /* [rows, (heads + 2 kv_heads) head_size] */
  const float *rotation; /* [rows, 2 pairs]: cosines, then sines */
  const int32_t *positions, *slots;
  uint8_t *cache;
  float *y; /* [rows, heads head_size] */
} Attention;

INLINE size_t padded_head(size_t head_size) { return divide_up(head_size, 16) * 16; }

INLINE size_t position_bytes(size_t head_size, bool quantized) {
  return quantized ? 2 * (padded_head(head_size) * 2 + 4) : 2 * padded_head(head_size) * 4;
}

/* ---- One instruction set */

typedef struct {
  const char *name;
  size_t task_panels; /* a matrix is divide_up(panels, task_panels) tasks */
  void (*normalize)(const Norm *, const float *x, float *y, size_t width);
  void (*prepare)(const Linear *, size_t row);
  void (*multiply)(const Linear *, size_t first_task, size_t end_task);
  void (*store)(const Attention *, size_t row, size_t kv_head);
  /* Queries are numbered row * group + head in the group. These share a slot and have consecutive positions. */
  void (*attend)(const Attention *, size_t first_query, size_t queries, size_t kv_head);
  /* These prefetch one piece, of a few kilobytes, of what `multiply` reads from a task on, and of a cached head. */
  void (*warm_weights)(const Linear *, size_t task, size_t piece);
  void (*warm_cache)(const Attention *, size_t row, size_t kv_head, size_t piece);
  uint32_t (*read_memory)(const uint8_t *data, size_t bytes, size_t streams);
} Kernels;

extern const Kernels avx512_vbmi2_kernels, avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

/* The set that STILLSHAPE_ISA names, or else the best here. NULL if this processor cannot run the named one. */
const Kernels *choose_kernels(void);
