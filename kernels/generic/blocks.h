/* Unpacking a block: its weights' values as unsigned bytes, and what scales them. Every kernel, and the embedding, reads
 * weights through these functions alone. */
#pragma once

#include "generic/headers.h"

enum { GROUPS = BLOCK / 4 };

typedef struct {
  const uint8_t *bytes; /* dense */
  const Header *header;
  size_t index; /* in its superblock */
  Words table;  /* see load_table */
} Block;

INLINE Words load_table(const Encoding *encoding, const Layout layout) {
  return is_indexed(layout) ? (Words)((Bytes)repeat_sixteen(encoding->values) + (uint8_t)value_offset(layout)) : (Words){0};
}

/* A line's bits from `lowest` on, moved to bit `place` of a code. */
INLINE Words field(const uint8_t *from, const int line, const int lowest, const int width, const int place) {
  const Words words = (Words)load(from + line * LINE);
#ifdef SHIFTS_BYTES
  if (lowest + width == 8 && !place) return (Words)((Bytes)words >> (uint8_t)lowest);
#endif
  return (lowest >= place ? words >> ((lowest - place) & 7) : words << ((place - lowest) & 7)) & 0x01010101u * (((1u << width) - 1) << place);
}

INLINE Words plane_codes(const uint8_t *from, const int group, const int bits) {
  if (bits == 8) return (Words)load(from + group * LINE);
  const Words low = field(from, group / 2, group % 2 * 4, 4, 0);
  const int extra = bits - 4;
  return extra ? low | field(from, 4 + group * extra / 8, group * extra % 8, extra, 4) : low;
}

INLINE Words tight_codes(const uint8_t *from, const int group, const int bits) {
  if (bits == 2) return field(from, group / 4, group % 4 * 2, 2, 0);
  if (bits == 3) {
    if (group < 6) return field(from, group / 2, group % 2 * 3, 3, 0);
    return field(from, group - 6, 6, 2, 0) | field(from, 2, group, 1, 2);
  }
  if (bits == 5) {
    if (group < 5) return field(from, group, 0, 5, 0);
    const int line = 2 * (group - 5);
    if (group < 7) return field(from, line, 5, 3, 0) | field(from, line + 1, 6, 2, 3);
    return field(from, line, 5, 3, 0) | field(from, 1, 5, 1, 3) | field(from, 3, 5, 1, 4);
  }
  const int line = group / 4 * 3;
  if (group % 4 < 3) return field(from, line + group % 4, 0, 6, 0);
  return field(from, line, 6, 2, 0) | field(from, line + 1, 6, 2, 2) | field(from, line + 2, 6, 2, 4);
}

/* Of two neighbouring groups: the two codes that each keeps, and their places in it. */
INLINE Words kept_codes(const uint8_t *from, const int pair) { return plane_codes(from, pair, 4); }
INLINE Words kept_places(const uint8_t *from, const int pair) { return field(from, 2, 2 * pair, 2, 0); }

INLINE Words picked_codes(const uint8_t *from, const int group) {
  const Words zeros = (Words){0} + 0x08080808, kept = kept_codes(from, group / 2) ^ zeros, shifts = kept_places(from, group / 2) << 3;
  const int at = group % 2 * 16;
  return zeros ^ (kept >> at & 0xFF) << (shifts >> at & 0xFF) ^ (kept >> (at + 8) & 0xFF) << (shifts >> (at + 8) & 0xFF);
}

/* The place in a block's first line of the vector that begins with row `output`. */
INLINE const uint8_t *codes_of(const Block *block, const int output, const Layout layout) {
  return block->bytes + codes_start(layout) + output * 4;
}

INLINE Words group_codes(const uint8_t *from, const int group, const Layout layout) {
  switch (TRAITS[layout].lines) {
    case PLANE_LINES: return plane_codes(from, group, code_bits(layout));
    case TIGHT_LINES: return tight_codes(from, group, code_bits(layout));
    case PICKED_LINES: return picked_codes(from, group);
    case FLOATS: break;
  }
  __builtin_unreachable();
}

/* For one vector of rows and a group of 4 inputs: each weight's value plus value_offset, a byte each. */
INLINE Words group_values(const Block *block, const int output, const int group, const Layout layout) {
  const Words codes = group_codes(codes_of(block, output, layout), group, layout);
  return is_indexed(layout) ? shuffle_bytes(block->table, codes) : codes;
}

INLINE Floats load_steps(const Block *block, const int output, const int step, const Layout layout) {
  switch (TRAITS[layout].steps) {
    case HALF_STEPS:
    case SHIFTED_STEPS: return load_halves(block->bytes + output * 2);
    case BYTE_STEPS: return load_panel_bytes(block->bytes, output / LANES);
    case HEADER_STEPS: return load(block->header->steps[block->index * steps_in_block(layout) + step] + output);
  }
  __builtin_unreachable();
}

/* For a layout that has them. */
INLINE Floats load_minima(const Block *block, const int output, const int step, const Layout layout) {
  if (has_headers(layout)) return load(block->header->minima[block->index * steps_in_block(layout) + step] + output);
  return -load_halves(block->bytes + codes_end(layout) + output * 2) * load_steps(block, output, step, layout);
}
