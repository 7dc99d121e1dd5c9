/* Rounding weights to an encoding's table of values, for conversion. Each lane is one row. */
#pragma once

#include "generic/vector.h"

enum { TRIED_MULTIPLIERS = 8 };

typedef struct {
  int count;
  float values[TABLE_VALUES], edges[TABLE_VALUES]; /* edge i lies between values i - 1 and i */
  const int8_t *multipliers;
} Codebook;

/* Its values rise, and so do the sizes of its multipliers. */
INLINE Codebook codebook_of(const Encoding *encoding) {
  Codebook book = {.count = 1 << code_bits(encoding->layout), .multipliers = encoding->multipliers};
  for (int i = 0; i < book.count; i++) book.values[i] = encoding->values[i];
  for (int i = 1; i < book.count; i++) book.edges[i] = (book.values[i - 1] + book.values[i]) / 2;
  return book;
}

INLINE Floats inverse_or_zero(Floats v) { return keep(magnitude(v) > 1e-30f, 1 / v); }

INLINE Floats nearest_values(Floats v, const Codebook *book, const int count) {
  Floats nearest = splat(book->values[0]);
  _Pragma("GCC unroll 16") for (int i = 1; i < count; i++) nearest = choose(v > book->edges[i], splat(book->values[i]), nearest);
  return nearest;
}

/* Signed, as all codes are until they are packed. */
INLINE Ints table_codes(Floats v, const Codebook *book) {
  Ints codes = (Ints){0} - book->count / 2;
  for (int i = 1; i < book->count; i++) codes -= v > book->edges[i];
  return codes;
}

INLINE Floats multipliers_at(Ints indices, const Codebook *book) {
  return to_floats((Ints)(shuffle_bytes(repeat_sixteen(book->multipliers), (Words)indices) << 24) >> 24);
}

/* A block, and what its errors cost. In a sweep, `wanted` is its weights plus what earlier columns pass on, and each of its
 * own columns passes on moves[column * stride + later] of its error. Otherwise there are no moves. */
typedef struct {
  const Floats *weights, *wanted;
  const float *costs, *moves;
  size_t stride;
} Trial;

INLINE Floats loss_at(Floats step, const Trial *trial, const Codebook *book, const int count) {
  const Floats inverse = inverse_or_zero(step);
  Floats wanted[BLOCK], loss = {0};
  memcpy(wanted, trial->wanted, sizeof wanted);
  NO_UNROLL for (size_t k = 0; k < BLOCK; k++) {
    const Floats rounded = nearest_values(keep(trial->weights[k] != 0.0f, wanted[k] * inverse), book, count) * step;
    loss += (wanted[k] - rounded) * (wanted[k] - rounded) * trial->costs[k];
    if (!trial->moves) continue;
    for (size_t later = k + 1; later < BLOCK; later++) wanted[later] += (trial->weights[k] - rounded) * trial->moves[k * trial->stride + later];
  }
  return loss;
}

/* The index of the multiplier with the least loss, among those near the one that puts the block's peak on `peak_value`. */
static Ints best_multipliers(const Trial *trial, Floats unit, const Codebook *book, float peak_value) {
  Floats peak = {0};
  for (int i = 0; i < BLOCK; i++) peak = maximum(peak, magnitude(trial->wanted[i]));
  const Floats ideal = peak * inverse_or_zero(magnitude(unit) * peak_value);
  Ints first = {0};
  for (int i = TRIED_MULTIPLIERS / 2; i < TABLE_VALUES - TRIED_MULTIPLIERS / 2; i++) first -= ideal > magnitude(splat(book->multipliers[i]));
  Ints best = first;
  Floats least = splat(INFINITY);
  for (int i = 0; i < TRIED_MULTIPLIERS; i++) {
    const Floats step = multipliers_at(first + i, book) * unit;
    const Floats loss = book->count == 4   ? loss_at(step, trial, book, 4)
                        : book->count == 8 ? loss_at(step, trial, book, 8)
                                           : loss_at(step, trial, book, TABLE_VALUES);
    best = (Ints)choose(loss < least, (Floats)(first + i), (Floats)best);
    least = choose(loss < least, loss, least);
  }
  return best;
}
