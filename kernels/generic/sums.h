/* From a block's integer dot products to its outputs' sums. Every quantized output is one chain of these operations in
 * input order, so no choice of loops changes its value. */
#pragma once

#include "generic/blocks.h"

enum { TILE_WIDTH = TILE_PANELS * PANEL };

/* Prepared inputs x[depth, rows], and some panels of a matrix. */
typedef struct {
  const Encoding *encoding;
  Reader *readers;
  size_t panels;
  const InputBlock *x;
  size_t rows, depth;
  /* The first lines of the columns of results and residuals that finishing the strip will touch, and their rows' stride. */
  uintptr_t columns[2 * TILE_PANELS];
  size_t column_count, stride;
} Strip;

/* Where a panel's sums start. A strip's are [its tiles of panels, rows, TILE_WIDTH]. */
INLINE size_t panel_sums(size_t panel, size_t rows) { return panel / TILE_PANELS * rows * TILE_WIDTH + panel % TILE_PANELS * PANEL; }

#ifdef WIDENING_GAIN
INLINE bool scales_while_widening(Layout layout) { return TRAITS[layout].steps == BYTE_STEPS && stays_short(layout); }
INLINE float widening_gain(Layout layout) { return scales_while_widening(layout) ? WIDENING_GAIN : 1; }
#else
INLINE float widening_gain(Layout layout) {
  (void)layout;
  return 1;
}
#endif

/* Of one vector of a block's outputs. */
typedef struct {
  Floats steps[2], minima[2];
  Floats unbias;     /* for BIASED_DOTS */
  Ints whole_scales; /* in place of `steps`, where widening applies them */
} Factors;

INLINE Factors block_factors(const Block *block, const int output, const Layout layout) {
  Factors factors = {0};
#ifdef WIDENING_GAIN
  if (scales_while_widening(layout)) return (Factors){.whole_scales = load_widening_scales(block->bytes + output)};
#endif
  UNROLL for (int step = 0; step < steps_in_block(layout); step++) {
    factors.steps[step] = load_steps(block, output, step, layout);
    if (has_minima(layout)) factors.minima[step] = load_minima(block, output, step, layout);
  }
  factors.unbias = (steps_in_block(layout) == 2 ? factors.steps[0] + factors.steps[1] : factors.steps[0]) * -ROUNDER;
  return factors;
}

INLINE Floats dots_as_floats(Ints dots, const Layout layout) {
#ifdef BIASED_DOTS
  return (Floats)dot_finish(dots, layout) - ROUNDER;
#else
  return to_floats(dot_finish(dots, layout));
#endif
}

/* The dot products times their step, added to what the block's earlier step gave.
 *
 * A biased dot product, read as a float, is already ROUNDER plus its value, which saves converting it: one instruction in
 * eleven. A step has at most 21 significant bits, so `unbias` is exact. Between two steps the sum is large, and is rounded
 * by about half a unit of the second dot product, which is far less than rounding the inputs has changed it.
 * Arm's multiply-add overwrites its addend, so there it is no dearer to subtract ROUNDER first. */
INLINE Floats weigh_dots(Floats earlier, Ints dots, const Factors *factors, const int step, const Layout layout) {
#if defined(BIASED_DOTS) && !defined(__aarch64__)
  return multiply_add((Floats)dot_finish(dots, layout), factors->steps[step], step ? earlier : factors->unbias);
#else
#ifdef WIDENING_GAIN
  if (scales_while_widening(layout)) return to_floats(dot_finish_scaled(dots, factors->whole_scales));
#endif
  const Floats products = dots_as_floats(dots, layout);
  return step ? multiply_add(products, factors->steps[step], earlier) : products * factors->steps[step];
#endif
}

/* What add_block needs of an InputBlock. It is read before any sum is stored, which the compiler fears may change it. */
typedef struct {
  float scale, sums[2];
} InputFactors;

INLINE InputFactors input_factors(const InputBlock *x, const Layout layout) {
  InputFactors factors = {.scale = x->scale};
  UNROLL for (int step = 0; step < steps_in_block(layout); step++)
    if (has_minima(layout)) factors.sums[step] = x->extras[steps_in_block(layout) + step].sum;
  return factors;
}

INLINE void add_block(float *sums, Floats weighed, const Factors *factors, InputFactors input, const Layout layout) {
  Floats total = multiply_add(weighed, splat(input.scale), load(sums));
  UNROLL for (int step = 0; step < steps_in_block(layout); step++)
    if (has_minima(layout)) total = multiply_add(factors->minima[step], splat(input.sums[step]), total);
  save(sums, total);
}

/* The groups that a step of the block covers. */
INLINE int first_group(const int step, const Layout layout) { return step * GROUPS / steps_in_block(layout); }
