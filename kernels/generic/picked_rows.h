/* A few rows times panels that keep two weights of every four. One shuffle picks each kept weight's input, which halves
 * the products. More rows are better served by spreading the weights once, as the tiles do, with the same results. */
#pragma once

#include "generic/sums.h"

enum { MOST_PICKED_ROWS = 8, PAIRS = GROUPS / 2 };

INLINE void picked_block(const Block *block, const InputBlock *x, size_t rows, float *sums) {
  const Layout layout = TWO_OF_FOUR;
  UNROLL for (int output = 0; output < PANEL; output += LANES) {
    const Factors factors = block_factors(block, output, layout);
    Words codes[PAIRS], picks[PAIRS]; /* the latter among 16 inputs */
    UNROLL for (int pair = 0; pair < PAIRS; pair++) {
      codes[pair] = kept_codes(codes_of(block, output, layout), pair);
      picks[pair] = kept_places(codes_of(block, output, layout), pair) | (pair % 2 ? 0x0C0C0808 : 0x04040000);
    }
    NO_UNROLL for (size_t row = 0; row < rows; row++) {
      const InputBlock *own = input_at(x, row, layout);
      Ints dots = {0}, offsets = {0}; /* each output picks other inputs, so the block's correction is of no use */
      UNROLL for (int pair = 0; pair < PAIRS; pair++) {
        const Words inputs = shuffle_bytes(repeat_sixteen(own->codes + pair / 2 * 16), picks[pair]);
        dots = dot_lanes(dots, codes[pair], inputs);
        offsets = dot_lanes(offsets, (Words){0} + 0x01010101u * (uint32_t)value_offset(layout), inputs);
      }
      const Floats weighed = to_floats(dot_finish(dots, layout) - dot_finish(offsets, layout)) * factors.steps[0];
      add_block(sums + row * TILE_WIDTH + output, weighed, &factors, input_factors(own, layout), layout);
    }
  }
}

INLINE void multiply_picked(const Strip *strip, float *sums) {
  const Layout layout = TWO_OF_FOUR;
  const size_t rows = strip->rows;
  const InputBlock *x = strip->x;
  Header headers[ROW_PANELS];
  for (size_t done = 0, count; done < strip->depth; done += count) {
    count = blocks_in_stretch(done, strip->depth, layout);
    for (size_t p = 0; p < strip->panels; p++)
      strip->readers[p].at += read_header(strip->readers[p].at, strip->encoding, count, headers + p, layout, STREAM_PREFETCH);
    for (size_t index = 0; index < count; index++, x = input_at(x, rows, layout))
      NO_UNROLL for (size_t p = 0; p < strip->panels; p++) {
        const Block block = {.bytes = read_block(strip->readers + p, layout, NULL), .header = headers + p, .index = index};
        prefetch_block(block.bytes, layout, STREAM_PREFETCH);
        picked_block(&block, x, rows, sums + panel_sums(p, rows));
      }
  }
}
