/* Rounding weights to codes, for conversion. Nothing is fused or reordered, so every instruction set writes the same folder. */
#pragma once

#include "generic/table_rounding.h"

enum { MOST_STEP_COLUMNS = 2 * BLOCK };

INLINE Floats nearest_codes(Floats v, float half_range) {
  const Floats clipped = -maximum(splat(1 - half_range), -maximum(splat(-half_range), v));
  return clipped + ROUNDER - ROUNDER;
}

/* Compilers vectorize this loop better than they narrow a vector. */
INLINE void save_codes(int8_t *restrict to, const Ints *codes, const size_t count) {
  int32_t wide[BLOCK];
  memcpy(wide, codes, divide_up(count, LANES) * sizeof *codes);
  for (size_t i = 0; i < count; i++) to[i] = (int8_t)wide[i];
}

INLINE void transpose(Floats square[LANES]) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2)
    UNROLL for (int i = 0; i < LANES; i++) {
      if (i & distance) continue;
      const Ints low = (lane_numbers() & distance) == 0;
      const Floats swapped = swap_lanes(choose(low, square[i + distance], square[i]), distance);
      square[i] = choose(low, square[i], swapped), square[i + distance] = choose(low, swapped, square[i + distance]);
    }
}

/* Each lane is `count` weights that share a scale. Its largest weight is tried on each of the peak codes, and the cheapest errors win. */
INLINE Floats best_scales(const Floats *weights, const int count, const ScaleSearch *search, const float *const costs) {
  Floats highest = weights[0], lowest_negated = -weights[0], zero_if_finite = {0};
  for (int i = 0; i < count; i++) {
    highest = maximum(highest, weights[i]), lowest_negated = maximum(lowest_negated, -weights[i]);
    zero_if_finite += weights[i] * 0.0f;
  }
  /* The peak goes to the negative side, which has one more code. */
  const Floats unit = choose(highest > lowest_negated, -highest, lowest_negated), inverse = inverse_or_zero(unit);
  Floats relative[MOST_STEP_COLUMNS];
  for (int i = 0; i < count; i++) relative[i] = weights[i] * inverse;
  float least_cost = costs ? costs[0] : 1;
  for (int i = 0; i < count && costs; i++) least_cost = costs[i] < least_cost ? costs[i] : least_cost;

  const float half_range = (float)value_offset(search->encoding->layout);
  Floats best_scale = {0}, best_gain = {0};
  for (size_t attempt = 0; attempt < search->peak_count; attempt++) {
    const double peak = search->peak_codes[attempt];
    /* Least squares for the scale, in terms of the rounding error, which float32 can still resolve at 8 bits. */
    Floats along = {0}, codes_squared = {0}, errors_squared = {0};
    for (int i = 0; i < count; i++) {
      const Floats exact = relative[i] * (float)peak, code = nearest_codes(exact, half_range), error = exact - code;
      const Floats dear_code = costs ? code * costs[i] : code, dear_error = costs ? error * costs[i] : error;
      along += error * dear_code, codes_squared += code * dear_code, errors_squared += error * dear_error;
    }
    const Floats stretch = along / maximum(splat(least_cost), codes_squared);
    const Floats gain = (float)(peak * peak) / (errors_squared - along * stretch + 1e-6f * least_cost);
    best_scale = choose(gain > best_gain, (1 + stretch) / (float)peak, best_scale);
    best_gain = maximum(best_gain, gain);
  }
  return choose(zero_if_finite == 0.0f, best_scale * unit, splat(NAN));
}

/* One block of the rows from `first` on, with a row in each lane. Rows past the last are zeros. */
INLINE void load_across(Floats across[BLOCK], const float *weights, size_t rows, size_t blocks, size_t first, size_t block) {
  for (int i = 0; i < BLOCK; i += LANES) {
    UNROLL for (int lane = 0; lane < LANES; lane++)
      across[i + lane] = first + lane < rows ? load(weights + ((first + lane) * blocks + block) * BLOCK + i) : splat(0);
    transpose(across + i);
  }
}

/* Two blocks may share a step. If a row's last is then alone, it is searched alone. */
static void search_scales(const float *weights, size_t rows, size_t blocks, size_t step_columns, const ScaleSearch *search, float *scales) {
  const size_t together = step_columns / BLOCK, steps = divide_up(blocks, together);
  for (size_t first = 0; first < rows; first += LANES)
    for (size_t step = 0, block = 0; step < steps; step++, block += together) {
      const size_t count = smaller(together, blocks - block);
      const float *costs = search->costs ? search->costs + block * BLOCK : NULL;
      Floats across[MOST_STEP_COLUMNS];
      for (size_t i = 0; i < count; i++) load_across(across + i * BLOCK, weights, rows, blocks, first, block + i);
      const Floats best = count > 1 ? best_scales(across, 2 * BLOCK, search, costs)
                          : costs   ? best_scales(across, BLOCK, search, costs)
                                    : best_scales(across, BLOCK, search, NULL);
      for (size_t lane = 0; lane < smaller(LANES, rows - first); lane++) scales[(first + lane) * steps + step] = best[lane];
    }
}

static void round_weights(const float *weights, size_t blocks, int bits, const float *scales, int8_t *codes) {
  const float half_range = (float)(1 << (bits - 1));
  for (size_t block = 0; block < blocks; block++) {
    const float inverse = scales[block] ? 1 / scales[block] : 0;
    Ints rounded[BLOCK / LANES];
    UNROLL for (int v = 0; v < BLOCK / LANES; v++)
      rounded[v] = round_to_ints(nearest_codes(load(weights + block * BLOCK + v * LANES) * inverse, half_range));
    save_codes(codes + block * BLOCK, rounded, BLOCK);
  }
}

static void round_to_table(const float *weights, size_t rows, size_t blocks, const ScaleSearch *search, const float *row_scales,
                           uint8_t *multipliers, int8_t *codes) {
  const Codebook book = codebook_of(search->encoding);
  for (size_t first = 0; first < rows; first += LANES) {
    const Floats unit = load_some(row_scales + first, rows - first) * ROW_SCALE_UNIT;
    for (size_t block = 0; block < blocks; block++) {
      Floats across[BLOCK];
      load_across(across, weights, rows, blocks, first, block);
      const Trial trial = {across, across, search->costs + block * BLOCK, NULL, 0};
      const Ints best = best_multipliers(&trial, unit, &book, (float)search->peak_codes[0]);
      const Floats inverse = inverse_or_zero(multipliers_at(best, &book) * unit);
      for (size_t lane = 0, at = first * blocks + block; lane < smaller(LANES, rows - first); lane++, at += blocks) {
        Ints rounded[BLOCK / LANES];
        UNROLL for (int v = 0; v < BLOCK / LANES; v++) rounded[v] = table_codes(load(weights + at * BLOCK + v * LANES) * inverse[lane], &book);
        save_codes(codes + at * BLOCK, rounded, BLOCK);
        multipliers[at] = (uint8_t)best[lane];
      }
    }
  }
}

/* Leaves values that are too large for float16 as large. */
INLINE Floats nearest_halves(Floats v) {
  const Floats normal = (Floats)(((Words)v + 0xFFF + ((Words)v >> 13 & 1)) & ~0x1FFFu);
  const Floats tiny = (Floats)((Ints)((magnitude(v) * 0x1p24f + ROUNDER - ROUNDER) * 0x1p-24f) | ((Ints)v & INT32_MIN));
  return choose(magnitude(v) < 0x1p-14f, tiny, choose(v == v, normal, v));
}

/* The float16 that equals each value. */
INLINE Ints half_bits(Floats v) {
  const Ints normal = ((Ints)magnitude(v) >> 13) - ((127 - 15) << 10), tiny = round_to_ints(magnitude(v) * 0x1p24f);
  return (Ints)choose(magnitude(v) < 0x1p-14f, (Floats)tiny, (Floats)normal) | ((Ints)v >> 16 & 0x8000);
}

/* With a row in each lane, four codes make the word that a panel's line has for that row. */
static ptrdiff_t pack_int8(const float *weights, size_t rows, size_t blocks, const float *column_scale, const ScaleSearch *search,
                           uint8_t *panels) {
  enum { BLOCK_BYTES = SCALE_BYTES + PANEL * BLOCK };
  ptrdiff_t zeros = 0;
  for (size_t first = 0; first < divide_up(rows, PANEL) * PANEL; first += LANES) {
    const Ints exists = lane_numbers() + (int32_t)first < (int32_t)rows;
    Ints row_zeros = {0}, too_large = {0};
    for (size_t block = 0; block < blocks; block++) {
      Floats across[BLOCK];
      load_across(across, weights, rows, blocks, first, block);
      for (int i = 0; i < BLOCK; i++) row_zeros -= across[i] == 0.0f, across[i] /= column_scale[block * BLOCK + i];
      const Floats scale = nearest_halves(best_scales(across, BLOCK, search, NULL)), inverse = inverse_or_zero(scale);
      too_large |= ~(magnitude(scale) <= 65504.0f);
      uint8_t *to = panels + (first / PANEL * blocks + block) * BLOCK_BYTES;
      save_shorts(to + first % PANEL * 2, exists & half_bits(scale));
      for (int group = 0; group < BLOCK / 4; group++) {
        Words word = {0};
        UNROLL for (int i = 0; i < 4; i++) word |= (Words)(round_to_ints(nearest_codes(across[4 * group + i] * inverse, 128)) + 128) << 8 * i;
        save(to + SCALE_BYTES + group * LINE + first % PANEL * 4, (Floats)word);
      }
    }
    for (size_t lane = 0; lane < LANES && first + lane < rows; lane++) {
      if (too_large[lane]) return -1;
      zeros += row_zeros[lane];
    }
  }
  return zeros;
}

/* Never 0, which would erase a block that is small beside the rest of its row. */
INLINE Floats nearest_multiples(Floats v) {
  const Floats nearest = nearest_codes(v, 128);
  return choose(nearest == 0.0f, splat(1), nearest);
}

/* For the columns that share a step: the scale as it is stored, and the step. */
typedef struct {
  Floats scale, step;
} ChosenStep;

static ChosenStep choose_step(const Trial *trial, size_t count, Floats unit, const ScaleSearch *search, const Codebook *book) {
  const Layout layout = search->encoding->layout;
  if (is_indexed(layout)) {
    const Ints best = best_multipliers(trial, unit, book, (float)search->peak_codes[0]);
    return (ChosenStep){to_floats(best), multipliers_at(best, book) * unit};
  }
  Floats kept[MOST_STEP_COLUMNS];
  for (size_t i = 0; i < count; i++) kept[i] = keep(trial->weights[i] != 0.0f, trial->wanted[i]);
  const Floats best = count == BLOCK ? best_scales(kept, BLOCK, search, trial->costs) : best_scales(kept, 2 * BLOCK, search, trial->costs);
  const Floats scale = TRAITS[layout].steps == BYTE_STEPS ? nearest_multiples(best * inverse_or_zero(unit)) : nearest_halves(best);
  return (ChosenStep){scale, scale * unit};
}

/* A step is chosen when the sweep reaches its columns, since earlier errors have moved their weights by then. */
static void sweep_columns(const Sweep *job, const ScaleSearch *search) {
  const size_t columns = job->columns, outputs = job->outputs, together = job->step_columns;
  const Layout layout = search->encoding->layout;
  const Codebook book = is_indexed(layout) ? codebook_of(search->encoding) : (Codebook){0};
  for (size_t first = 0; first < outputs; first += LANES) {
    const size_t count = outputs - first;
    const Floats unit = job->row_scales ? load_some(job->row_scales + first, count) * ROW_SCALE_UNIT : splat(1);
    Floats weights[MOST_SWEPT_COLUMNS], wanted[MOST_SWEPT_COLUMNS];
    for (size_t k = 0, at = first; k < columns; k++, at += outputs) {
      weights[k] = load_some(job->weights + at, count);
      wanted[k] = weights[k] + load_some(job->errors + at, count);
    }
    for (size_t start = 0; start < columns; start += together) {
      const Trial trial = {weights + start, wanted + start, search->costs + start, job->moves + start * (columns + 1), columns};
      const ChosenStep chosen = choose_step(&trial, together, unit, search, &book);
      const Floats inverse = inverse_or_zero(chosen.step);
      save_some(job->scales + start / together * outputs + first, chosen.scale, count);
      for (size_t k = start; k < start + together; k++) {
        const Floats exact = keep(weights[k] != 0.0f, wanted[k] * inverse);
        const Floats value = is_indexed(layout) ? nearest_values(exact, &book, book.count) : nearest_codes(exact, (float)value_offset(layout));
        const Ints code = is_indexed(layout) ? table_codes(exact, &book) : round_to_ints(value);
        const Floats error = weights[k] - value * chosen.step;
        save_codes(job->codes + k * outputs + first, &code, smaller(count, LANES));
        save_some(job->errors + k * outputs + first, error, count);
        const float *moves = job->moves + k * columns;
        for (size_t later = k + 1; later < columns; later++) wanted[later] += error * moves[later];
      }
    }
  }
}
