/* Many rows times a panel, with Arm's instruction that multiplies two outputs by two rows, over 8 inputs.
 *
 * A superblock of weights is unpacked once, into that instruction's order, and four rows at a time pass over it with their
 * sums in registers. It rounds where sums.h does, so the bits are those of one row alone.
 * A "quad" is a vector for two outputs and two rows: o0 r0, o0 r1, o1 r0, o1 r1. */
#pragma once

#include "generic/sums.h"

/* Fewer would not repay the unpacking. It cannot depend on the layout, since a gate may share its matrix's inputs. */
INLINE bool pairs_rows(size_t rows) { return rows >= 4; }

enum { OUTPUT_PAIRS = PANEL / 2, EIGHTS = BLOCK / 8 };

/* What lies in the place of two neighbouring rows' InputBlocks. A band's odd last row keeps its InputBlock. */
typedef struct {
  int8_t codes[EIGHTS][2][8];
  float factors[][2]; /* the scales, and where there are minima each step's sums */
} InputPair;

/* `row` is 0 or 1. */
INLINE void save_in_pair(const InputBlock *block, InputPair *pair, size_t row, Layout layout) {
  UNROLL for (int i = 0; i < EIGHTS; i++) memcpy(pair->codes[i][row], block->codes + 8 * i, 8);
  pair->factors[0][row] = block->scale;
  for (int step = 0; step < steps_in_block(layout) && has_minima(layout); step++)
    pair->factors[1 + step][row] = block->extras[steps_in_block(layout) + step].sum;
}

/* As quantize_blocks, for row number `row` of a band of `rows`. */
INLINE void quantize_in_pair(const float *values, size_t count, InputBlock *blocks, size_t row, size_t rows, Layout layout) {
  union {
    InputBlock block;
    uint8_t room[LINE];
  } own;
  InputBlock *const first = (InputBlock *)((uint8_t *)blocks - row % 2 * input_bytes(layout));
  for (size_t i = 0; i < count; i++) {
    quantize_block(values + i * BLOCK, &own.block, layout);
    save_in_pair(&own.block, (InputPair *)input_at(first, i * rows, layout), row % 2, layout);
  }
}

/* Products overwrite what they add to, so each pair of rows loads its own copy of that: loads leave the vector units free. */
typedef struct {
  Ints rounders[2];
  Floats steps[2][OUTPUT_PAIRS], unbias[OUTPUT_PAIRS][2]; /* quads */
  int8x16_t values[OUTPUT_PAIRS][EIGHTS];                 /* signed */
  Floats minima[2][OUTPUT_PAIRS];
} Staged;

INLINE void stage_block(const Block *block, Staged *to, const Layout layout) {
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
    const Factors factors = block_factors(block, v * LANES, layout);
    UNROLL for (int step = 0; step < steps_in_block(layout); step++) {
      const Floats quads[2] = {vzip1q_f32(factors.steps[step], factors.steps[step]), vzip2q_f32(factors.steps[step], factors.steps[step])};
      UNROLL for (int o = 0; o < 2; o++) to->steps[step][2 * v + o] = quads[o];
      UNROLL for (int o = 0; o < 2; o++)
        if (steps_in_block(layout) == 1) to->unbias[2 * v + o][0] = to->unbias[2 * v + o][1] = quads[o] * -ROUNDER;
      if (!has_minima(layout)) continue;
      to->minima[step][2 * v] = vzip1q_f32(factors.minima[step], factors.minima[step]);
      to->minima[step][2 * v + 1] = vzip2q_f32(factors.minima[step], factors.minima[step]);
    }
    Bytes values[2][EIGHTS];
    UNROLL for (int i = 0; i < EIGHTS; i++) {
      const Words first = group_values(block, v * LANES, 2 * i, layout), second = group_values(block, v * LANES, 2 * i + 1, layout);
      values[0][i] = (Bytes)vzip1q_u32(first, second), values[1][i] = (Bytes)vzip2q_u32(first, second);
    }
    UNROLL for (int o = 0; o < 2; o++)
      UNROLL for (int i = 0; i < EIGHTS; i++) to->values[2 * v + o][i] = (int8x16_t)(values[o][i] - (uint8_t)value_offset(layout));
    __asm__ volatile("" ::: "memory"); /* or the compiler loads the whole block first, and must spill */
  }
}

/* An odd row is taken as a pair of itself. */
INLINE int8x16_t pair_codes(const InputBlock *x, const int eight, const bool odd) {
  return odd ? vcombine_s8(vld1_s8(x->codes + 8 * eight), vld1_s8(x->codes + 8 * eight)) : vld1q_s8(*((const InputPair *)x)->codes[eight]);
}

/* Number 0 is the scales. The steps' sums follow. */
INLINE Floats pair_factors(const InputBlock *x, const int number, const bool odd, const int steps) {
  if (odd) return splat(number ? x->extras[steps + number - 1].sum : x->scale);
  uint64_t both;
  memcpy(&both, ((const InputPair *)x)->factors[number], sizeof both);
  return (Floats)vdupq_n_u64(both);
}

/* Adds a staged block's products with R pairs of rows to their quads. Only the layout's steps and minima matter here. */
INLINE void paired_block(const Staged *staged, const InputBlock *x, Floats totals[][OUTPUT_PAIRS], const int R, const bool odd,
                         const Layout layout) {
  const int steps = steps_in_block(layout);
  int8x16_t codes[2][EIGHTS];
  Floats scales[2];
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int i = 0; i < EIGHTS; i++) codes[r][i] = pair_codes(input_at(x, 2 * r, layout), i, odd);
    scales[r] = pair_factors(input_at(x, 2 * r, layout), 0, odd, steps);
  }
  UNROLL for (int o = 0; o < OUTPUT_PAIRS; o++) {
    Floats weighed[2];
    UNROLL for (int step = 0; step < steps; step++) {
      Ints dots[2];
      __asm__ volatile("" ::: "memory");
      UNROLL for (int r = 0; r < R; r++) dots[r] = staged->rounders[r];
      UNROLL for (int i = step * EIGHTS / steps; i < (step + 1) * EIGHTS / steps; i++)
        UNROLL for (int r = 0; r < R; r++) dots[r] = vmmlaq_s32(dots[r], staged->values[o][i], codes[r][i]);
      __asm__ volatile("" : "+w"(dots[R - 1]) : : "memory");
      UNROLL for (int r = 0; r < R; r++) /* with one step, `unbias` is exact, so both forms round alike */
        weighed[r] = steps == 1 ? multiply_add((Floats)dots[r], staged->steps[0][o], staged->unbias[o][r])
                     : step     ? multiply_add((Floats)dots[r] - ROUNDER, staged->steps[1][o], weighed[r])
                                : ((Floats)dots[r] - ROUNDER) * staged->steps[0][o];
    }
    UNROLL for (int r = 0; r < R; r++) {
      totals[r][o] = multiply_add(weighed[r], scales[r], totals[r][o]);
      __asm__ volatile("" : "+w"(totals[r][o])); /* finished here, so that its registers are free for the next */
    }
  }
  UNROLL for (int step = 0; step < steps; step++)
    UNROLL for (int o = 0; o < OUTPUT_PAIRS; o++)
      UNROLL for (int r = 0; r < R; r++)
        if (has_minima(layout))
          totals[r][o] = multiply_add(staged->minima[step][o], pair_factors(input_at(x, 2 * r, layout), 1 + step, odd, steps), totals[r][o]);
}

INLINE void paired_tile(const Staged *staged, size_t count, const InputBlock *x, size_t rows, Floats quads[][OUTPUT_PAIRS],
                        const int R, const bool odd, const Layout layout) {
  Floats totals[2][OUTPUT_PAIRS];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int o = 0; o < OUTPUT_PAIRS; o++) totals[r][o] = quads[r][o];
  const Staged *const end = staged + count;
  NO_UNROLL do {
    paired_block(staged, x, totals, R, odd, layout);
    x = input_at(x, rows, layout);
  } while (++staged < end);
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int o = 0; o < OUTPUT_PAIRS; o++) quads[r][o] = totals[r][o];
}

/* Two steps need the registers of the second pair of rows. */
INLINE void pass_rows(const Staged *staged, size_t count, const InputBlock *x, size_t rows, Floats quads[][OUTPUT_PAIRS], const Layout layout) {
  size_t row = 0;
  NO_UNROLL for (; steps_in_block(layout) == 1 && row + 4 <= rows; row += 4)
    paired_tile(staged, count, input_at(x, row, layout), rows, quads + row / 2, 2, false, layout);
  NO_UNROLL for (; row + 2 <= rows; row += 2) paired_tile(staged, count, input_at(x, row, layout), rows, quads + row / 2, 1, false, layout);
  if (row < rows) paired_tile(staged, count, input_at(x, row, layout), rows, quads + row / 2, 1, true, layout);
}

/* Once staged, all layouts are like one of these four. */
static __attribute__((noinline)) void multiply_staged(const Staged *staged, size_t count, const InputBlock *x, size_t rows,
                                                      Floats quads[][OUTPUT_PAIRS], Layout layout) {
  if (steps_in_block(layout) == 1 && !has_minima(layout)) pass_rows(staged, count, x, rows, quads, INT8);
  if (steps_in_block(layout) == 1 && has_minima(layout)) pass_rows(staged, count, x, rows, quads, MINIMA_4);
  if (steps_in_block(layout) == 2 && !has_minima(layout)) pass_rows(staged, count, x, rows, quads, HALVED_6);
  if (steps_in_block(layout) == 2 && has_minima(layout)) pass_rows(staged, count, x, rows, quads, HALVED_MINIMA_2);
}

static __attribute__((noinline)) void save_quads(Floats quads[][OUTPUT_PAIRS], size_t rows, float *sums) {
  for (size_t row = 0; row < rows; row += 2, quads++, sums += 2 * TILE_WIDTH)
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
      save(sums + v * LANES, vuzp1q_f32((*quads)[2 * v], (*quads)[2 * v + 1]));
      if (row + 1 < rows) save(sums + TILE_WIDTH + v * LANES, vuzp2q_f32((*quads)[2 * v], (*quads)[2 * v + 1]));
    }
}

INLINE void multiply_paired(const Strip *strip, float *sums, const Layout layout) {
  _Alignas(64) uint8_t spare[LINE + PANEL * BLOCK];
  Staged staged[SUPERBLOCK];
  Floats quads[MOST_BAND_ROWS / 2][OUTPUT_PAIRS];
  Header header;
  const size_t rows = strip->rows;
  for (size_t i = 0; i < SUPERBLOCK; i++) staged[i].rounders[0] = staged[i].rounders[1] = vdupq_n_s32(ROUNDER_BITS);
  for (size_t p = 0; p < strip->panels; p++) {
    Reader reader = strip->readers[p];
    memset(quads, 0, divide_up(rows, 2) * sizeof *quads);
    for (size_t done = 0; done < strip->depth; done += SUPERBLOCK) {
      const size_t count = smaller(SUPERBLOCK, strip->depth - done);
      reader.at += read_header(reader.at, strip->encoding, count, &header, layout, TILE_PREFETCH);
      const Words table = load_table(strip->encoding, layout);
      NO_UNROLL for (size_t index = 0; index < count; index++) {
        prefetch_block(reader.at, layout, TILE_PREFETCH);
        const Block block = {read_block(&reader, layout, spare + LINE - SCALE_BYTES), &header, index, table};
        stage_block(&block, staged + index, dense_layout(layout));
      }
      multiply_staged(staged, count, input_at(strip->x, done * rows, layout), rows, quads, layout);
    }
    save_quads(quads, rows, sums + panel_sums(p, rows));
    strip->readers[p] = reader;
  }
}
