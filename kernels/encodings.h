/* The table of encodings: how a matrix's bytes are laid out. docs/model-format.md has the bits, and
 * graph_tools/weights/encodings.py is this table for the writer.
 *
 * A matrix is panels of PANEL rows. A quantized panel is blocks of BLOCK inputs, each of which has lines of codes. A weight
 * is step * value + minimum, where the value is what its code stands for.
 *
 * The kernels are compiled once for each Layout, which is all that their inner loops must know. An Encoding is a layout
 * and what they can as well learn while they run: its table of values, and how its superblocks' headers give the steps. */
#pragma once

#include "basics.h"

enum { PANEL = 16, BLOCK = 32, SUPERBLOCK = 8 /* blocks */, LINE = 64, SCALE_BYTES = 2 * PANEL, TABLE_VALUES = 16 };

typedef enum {
  FLOATS,
  PLANE_LINES, /* whole bytes, or nibbles and then lines for the bits above them */
  TIGHT_LINES, /* most groups lie whole in a line, and the others in the bits left over */
  PICKED_LINES /* two codes of every four, and then their places */
} Lines;

typedef enum {
  HALF_STEPS,    /* float16, before the block's lines */
  SHIFTED_STEPS, /* the same, and float16 zero points after them */
  BYTE_STEPS,    /* int8, before the lines */
  HEADER_STEPS   /* in the header of the block's superblock */
} StepSource;

/* Without VNNI, byte products are summed in 16 bits. This is how many can be, given the range of the values. "With room"
 * means that the inputs are rounded coarsely enough for that. */
typedef enum { WHOLE_STEP, WHOLE_STEP_WITH_ROOM, FOURS, FOURS_WITH_ROOM, PAIRS_WITH_ROOM } ShortSums;

enum {
  INDEXED = 1, /* a code is an index into the encoding's values, and not a value itself */
  HALVED = 2,  /* each half of a block has a step of its own */
  MINIMA = 4,  /* each step has a minimum */
  BITMASK = 8  /* bytes of zero codes are left out, and a mask says which */
};

/* A name, the bits of a code and of a value, and the four kinds above. A value of b bits is from -2^(b-1) to 2^(b-1) - 1.
 * FINE_INT8 has the bytes of INT8. Without VNNI it rounds its inputs more finely, and takes a fifth more arithmetic. */
#define QUANTIZED_LAYOUTS(X)                                                                        \
  X(INT8,                8, 8, PLANE_LINES,  HALF_STEPS,    FOURS_WITH_ROOM,      0)                \
  X(FINE_INT8,           8, 8, PLANE_LINES,  HALF_STEPS,    PAIRS_WITH_ROOM,      0)                \
  X(INT6,                6, 6, PLANE_LINES,  HALF_STEPS,    FOURS,                0)                \
  X(INT5,                5, 5, PLANE_LINES,  HALF_STEPS,    WHOLE_STEP,           0)                \
  X(INT4,                4, 4, PLANE_LINES,  HALF_STEPS,    WHOLE_STEP,           0)                \
  X(SPARSE_INT8,         8, 8, PLANE_LINES,  HALF_STEPS,    FOURS_WITH_ROOM,      BITMASK)          \
  X(SPARSE_INT4,         4, 4, PLANE_LINES,  HALF_STEPS,    WHOLE_STEP,           BITMASK)          \
  X(SHIFTED_INT5,        5, 5, PLANE_LINES,  SHIFTED_STEPS, WHOLE_STEP,           MINIMA)           \
  X(SHIFTED_INT4,        4, 4, PLANE_LINES,  SHIFTED_STEPS, WHOLE_STEP,           MINIMA)           \
  X(COMPACT_INT6,        6, 6, TIGHT_LINES,  BYTE_STEPS,    FOURS,                0)                \
  X(COMPACT_INT5,        5, 5, TIGHT_LINES,  BYTE_STEPS,    WHOLE_STEP,           0)                \
  X(COMPACT_INT4,        4, 4, PLANE_LINES,  BYTE_STEPS,    WHOLE_STEP,           0)                \
  X(HALVED_6,            6, 6, TIGHT_LINES,  HEADER_STEPS,  WHOLE_STEP,           HALVED)           \
  X(MINIMA_5,            5, 5, TIGHT_LINES,  HEADER_STEPS,  WHOLE_STEP,           MINIMA)           \
  X(MINIMA_4,            4, 4, PLANE_LINES,  HEADER_STEPS,  WHOLE_STEP,           MINIMA)           \
  X(HALVED_3,            3, 3, TIGHT_LINES,  HEADER_STEPS,  WHOLE_STEP,           HALVED)           \
  X(HALVED_MINIMA_2,     2, 2, TIGHT_LINES,  HEADER_STEPS,  WHOLE_STEP,           HALVED | MINIMA)  \
  X(WIDE_TABLE_4,        4, 8, PLANE_LINES,  HEADER_STEPS,  FOURS_WITH_ROOM,      INDEXED)          \
  X(TABLE_4,             4, 6, PLANE_LINES,  HEADER_STEPS,  WHOLE_STEP_WITH_ROOM, INDEXED)          \
  X(HALVED_TABLE_4,      4, 6, PLANE_LINES,  HEADER_STEPS,  WHOLE_STEP,           INDEXED | HALVED) \
  X(TABLE_3,             3, 6, TIGHT_LINES,  HEADER_STEPS,  WHOLE_STEP_WITH_ROOM, INDEXED)          \
  X(WIDE_HALVED_TABLE_3, 3, 8, TIGHT_LINES,  HEADER_STEPS,  FOURS_WITH_ROOM,      INDEXED | HALVED) \
  X(TABLE_2,             2, 6, TIGHT_LINES,  HEADER_STEPS,  WHOLE_STEP_WITH_ROOM, INDEXED)          \
  X(TWO_OF_FOUR,         3, 4, PICKED_LINES, HEADER_STEPS,  WHOLE_STEP,           0)

#define LAYOUT_NAME(name, ...) name,
typedef enum { FLOAT32, FLOAT16, QUANTIZED_LAYOUTS(LAYOUT_NAME) } Layout;

typedef struct {
  int bits, value_bits;
  Lines lines;
  StepSource steps;
  ShortSums short_sums;
  int flags;
} Traits;

#define LAYOUT_TRAITS(name, ...) [name] = {__VA_ARGS__},
static const Traits TRAITS[] = {
    [FLOAT32] = {.bits = 32, .lines = FLOATS}, [FLOAT16] = {.bits = 16, .lines = FLOATS}, QUANTIZED_LAYOUTS(LAYOUT_TRAITS)};

/* What a header has for each step, after its float16 scales. Where there are minima, they follow in the same form. */
typedef enum {
  NO_SUB_SCALES,
  NIBBLES, /* indices into the encoding's multipliers */
  SIX_BITS,
  SIGNED_SIX_BITS,
  SIGNED_BYTES,
  FLOAT16S,
  FLOAT16_FOR_TWO, /* blocks */
  EXPONENTS,       /* of two, plus 128 */
  FLOAT8S          /* E4M3, with no sign */
} SubScales;

/* One for each row ends the panel, and multiplies all its steps. A float16 one counts in ROW_SCALE_UNIT. */
typedef enum { NO_ROW_SCALES, HALF_ROW_SCALES, FLOAT_ROW_SCALES } RowScales;
#define ROW_SCALE_UNIT 0x1p-7f

typedef struct {
  const char *name;
  Layout layout;
  RowScales row_scales;
  SubScales sub_scales;
  float super_scale; /* if not 0, a header begins with float16 scales, which count in this unit */
  int8_t values[TABLE_VALUES], multipliers[TABLE_VALUES];
} Encoding;

/* NULL if there is none of that name. */
const Encoding *find_encoding(const char *name);
/* The one whose bytes a bitmask leaves zeros out of. Any other is its own. */
const Encoding *dense_encoding(const Encoding *);

/* A sparse matrix ends with this many spare bytes, so that a block which starts inside it can be read whole. */
enum { SPARSE_SLACK = 704 };

/* ---- What follows from a layout */

INLINE bool is_quantized(Layout layout) { return TRAITS[layout].lines != FLOATS; }
INLINE bool is_indexed(Layout layout) { return TRAITS[layout].flags & INDEXED; }
INLINE bool has_minima(Layout layout) { return TRAITS[layout].flags & MINIMA; }
INLINE bool is_sparse(Layout layout) { return TRAITS[layout].flags & BITMASK; }
INLINE bool has_headers(Layout layout) { return TRAITS[layout].steps == HEADER_STEPS; }
INLINE int code_bits(Layout layout) { return TRAITS[layout].bits; }
INLINE int steps_in_block(Layout layout) { return TRAITS[layout].flags & HALVED ? 2 : 1; }
/* The products take unsigned bytes, which are the values plus this. */
INLINE int value_offset(Layout layout) { return 1 << (TRAITS[layout].value_bits - 1); }

/* The layout of a block once its bitmask is spread. */
INLINE Layout dense_layout(Layout layout) { return layout == SPARSE_INT8 ? INT8 : layout == SPARSE_INT4 ? INT4 : layout; }

/* For codes of 8 or 4 bits: the size of a sparse block's mask, and the byte that it leaves out. */
INLINE size_t mask_bytes(int bits) { return PANEL * BLOCK / 64 * (size_t)bits; }
INLINE uint8_t zero_byte(int bits) { return bits == 4 ? 0x88 : 0x80; }

/* Its offsets and its slack. The kernels check the rest as they read. */
INLINE size_t least_sparse_bytes(size_t outputs) { return (divide_up(outputs, PANEL) + 1) * sizeof(uint64_t) + SPARSE_SLACK; }

INLINE size_t codes_start(Layout layout) {
  switch (TRAITS[layout].steps) {
    case HALF_STEPS:
    case SHIFTED_STEPS: return SCALE_BYTES;
    case BYTE_STEPS: return PANEL;
    case HEADER_STEPS: return 0;
  }
  __builtin_unreachable();
}

INLINE size_t codes_end(Layout layout) { return codes_start(layout) + LINE * (size_t)code_bits(layout); }

/* When dense. */
INLINE size_t block_bytes(Layout layout) { return codes_end(layout) + (TRAITS[layout].steps == SHIFTED_STEPS ? SCALE_BYTES : 0); }

/* ---- What follows from an encoding */

INLINE size_t row_scale_bytes(const Encoding *encoding) {
  switch (encoding->row_scales) {
    case NO_ROW_SCALES: return 0;
    case HALF_ROW_SCALES: return SCALE_BYTES;
    case FLOAT_ROW_SCALES: return PANEL * sizeof(float);
  }
  __builtin_unreachable();
}

/* For a superblock of so many blocks. Only a panel's last has fewer than SUPERBLOCK. */
INLINE size_t sub_scale_bytes(const Encoding *encoding, size_t blocks) {
  const size_t each = PANEL * (size_t)steps_in_block(encoding->layout);
  switch (encoding->sub_scales) {
    case NO_SUB_SCALES: return 0;
    case NIBBLES: return SUPERBLOCK * each / 2;
    case SIX_BITS:
    case SIGNED_SIX_BITS: return SUPERBLOCK * each * 6 / 8;
    case SIGNED_BYTES:
    case EXPONENTS:
    case FLOAT8S: return blocks * each;
    case FLOAT16S: return blocks * each * 2;
    case FLOAT16_FOR_TWO: return divide_up(blocks, 2) * each * 2;
  }
  __builtin_unreachable();
}

INLINE size_t header_bytes(const Encoding *encoding, size_t blocks) {
  return ((encoding->super_scale ? SCALE_BYTES : 0) + sub_scale_bytes(encoding, blocks)) * (has_minima(encoding->layout) ? 2 : 1);
}

/* When dense. */
INLINE size_t panel_bytes(const Encoding *encoding, size_t inputs) {
  if (!is_quantized(encoding->layout)) return inputs * PANEL * (size_t)code_bits(encoding->layout) / 8;
  const size_t blocks = divide_up(inputs, BLOCK), rest = blocks % SUPERBLOCK;
  const size_t headers = blocks / SUPERBLOCK * header_bytes(encoding, SUPERBLOCK) + (rest ? header_bytes(encoding, rest) : 0);
  return headers + blocks * block_bytes(encoding->layout) + row_scale_bytes(encoding);
}
