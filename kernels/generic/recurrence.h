/* Short convolutions and scans. kernels.h gives the maths. */
#pragma once

#include "generic/activation.h"
#include "generic/norm.h"

static void convolve(const Convolution *job, const float *const seen[], size_t width, size_t first, size_t count, float *y) {
  for (size_t i = first, end = first + count; i < end; i += LANES) {
    Floats sum = job->bias ? load_some(job->bias + i, end - i) : (Floats){0};
    for (size_t age = 0; age < job->taps && seen[age]; age++)
      sum = multiply_add(load_some(seen[age] + i, end - i), load_some(job->weight + age * width + i, end - i), sum);
    save_some(y + i, activate(job->activation, sum), end - i);
  }
}

INLINE void scale_to_length(float *head, size_t size, float length) {
  Floats squares = {0};
  for (size_t i = 0; i < size; i += LANES) squares = multiply_add(load_some(head + i, size - i), load_some(head + i, size - i), squares);
  const float factor = length / sqrtf(sum_lanes(squares) + 1e-6f);
  for (size_t i = 0; i < size; i += LANES) save_some(head + i, load_some(head + i, size - i) * factor, size - i);
}

static void prepare_scan(const Scan *job, size_t row, float *prepared) {
  const size_t width = scan_input_width(job), size = job->key_size;
  memcpy(prepared, job->x + row * width, width * sizeof(float));
  for (size_t head = 0; job->rule == DELTA_RULE && head < 2 * job->key_heads; head++)
    scale_to_length(prepared + head * size, size, head < job->key_heads ? 1 / sqrtf((float)size) : 1);
  const float *rates = job->rates + row * rates_width(job);
  float *decays = prepared + width, *strengths = decays + job->heads;
  for (size_t head = 0; head < job->heads; head++) {
    const float raw = rates[head] + job->step_bias[head], step = raw > 20 ? raw : log1pf(expf(raw));
    decays[head] = exponential(splat(-expf(job->log_rate[head]) * step))[0];
    strengths[head] = job->rule == DELTA_RULE ? sigmoid(splat(rates[job->heads + head]))[0] : step;
  }
}

enum { STATE_VECTORS = STATE_COLUMNS / LANES };
/* Sums over the keys go in so many chains, so that no multiply-add waits for the one before. */
enum { CHAINS = STATE_VECTORS >= 8 ? 1 : STATE_VECTORS >= 4 ? 2 : 4 };

/* sums = state^T by. With a `change`, each row of the state first becomes decay * itself + key * change. */
INLINE void read_state(float *state, size_t size, const float *by, Floats sums[STATE_VECTORS], const Floats *change,
                       const float *key, float decay) {
  Floats chains[CHAINS][STATE_VECTORS] = {{{0}}};
  for (size_t first = 0; first < size; first += CHAINS)
    UNROLL for (size_t chain = 0; chain < CHAINS; chain++) {
      const size_t k = first + chain;
      if (k >= size) break;
      UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
        float *at = state + k * STATE_COLUMNS + v * LANES;
        Floats held = load(at);
        if (change) save(at, held = multiply_add(held, splat(decay), change[v] * key[k]));
        chains[chain][v] = multiply_add(held, splat(by[k]), chains[chain][v]);
      }
    }
  UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
    sums[v] = chains[0][v];
    UNROLL for (size_t chain = 1; chain < CHAINS; chain++) sums[v] += chains[chain][v];
  }
}

static void advance_scan(const Scan *job, size_t head, size_t column, const float *prepared, float *state, float *y) {
  const size_t size = job->key_size, keys = job->key_heads * size, count = job->value_size - column;
  const size_t at = head * job->value_size + column, to_next_row = prepared_width(job) * sizeof(float);
  const float *query = prepared + head / (job->heads / job->key_heads) * size, *key = query + keys, *value = prepared + 2 * keys + at;
  const float *decay = prepared + scan_input_width(job) + head, *strength = decay + job->heads;
  prefetch_range((uintptr_t)query + to_next_row, size * sizeof(float));
  prefetch_range((uintptr_t)key + to_next_row, size * sizeof(float));
  prefetch_range((uintptr_t)value + to_next_row, STATE_COLUMNS * sizeof(float));

  Floats values[STATE_VECTORS], change[STATE_VECTORS], sums[STATE_VECTORS] = {{0}};
  if (job->rule == DELTA_RULE) read_state(state, size, key, sums, NULL, NULL, 0);
  UNROLL for (size_t v = 0; v < STATE_VECTORS; v++) {
    values[v] = v * LANES < count ? load_some(value + v * LANES, count - v * LANES) : (Floats){0};
    change[v] = (values[v] - sums[v] * *decay) * *strength;
  }
  read_state(state, size, query, sums, change, key, *decay);
  UNROLL for (size_t v = 0; v < STATE_VECTORS; v++)
    if (y && v * LANES < count)
      save_some(y + at + v * LANES, job->skip ? sums[v] + values[v] * job->skip[head] : sums[v], count - v * LANES);
}

INLINE void apply_gate(float *y, const float *gate, size_t width) {
  for (size_t i = 0; i < width; i += LANES)
    save_some(y + i, load_some(y + i, width - i) * activate(SILU, load_some(gate + i, width - i)), width - i);
}

static void finish_scan(const Scan *job, size_t row) {
  const size_t width = values_width(job);
  float *y = job->y + row * width;
  if (job->rule == MAMBA_2) apply_gate(y, job->gate + row * width, width);
  for (size_t at = 0; at < width; at += job->norm_width)
    normalize(&(Norm){RMS_NORM, job->epsilon, job->norm_weight + at, NULL}, y + at, y + at, job->norm_width);
  if (job->rule == DELTA_RULE) apply_gate(y, job->gate + row * width, width);
}
