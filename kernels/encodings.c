#include "encodings.h"

#include <string.h>

#define IQ4_VALUES {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}
#define FP4_VALUES {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12} /* twice E2M1's */
#define COUNTING {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#define ODD {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31}
#define SIGNED_ODD {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15}
/* Our own. They rise in size, and most are close to a row's usual one. A negative one mirrors the lopsided values. */
#define OWN_HEADERS HALF_ROW_SCALES, NIBBLES, .multipliers = {9, -13, 15, -16, 17, -18, 19, -20, 22, -23, 25, -28, 32, -40, 64, -127}

static const Encoding encodings[] = {
    {"float32", .layout = FLOAT32},
    {"float16", .layout = FLOAT16},
    {"int8", .layout = INT8},
    {"fine_int8", .layout = FINE_INT8},
    {"int6", .layout = INT6},
    {"int5", .layout = INT5},
    {"int4", .layout = INT4},
    {"sparse_int8", .layout = SPARSE_INT8},
    {"sparse_int4", .layout = SPARSE_INT4},
    {"shifted_int5", .layout = SHIFTED_INT5},
    {"shifted_int4", .layout = SHIFTED_INT4},
    {"compact_int6", COMPACT_INT6, .row_scales = HALF_ROW_SCALES},
    {"compact_int5", COMPACT_INT5, .row_scales = HALF_ROW_SCALES},
    {"compact_int4", COMPACT_INT4, .row_scales = HALF_ROW_SCALES},
    {"table4", TABLE_4, OWN_HEADERS, .values = {-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27}},
    {"table3", TABLE_3, OWN_HEADERS, .values = {-32, -20, -12, -6, 0, 6, 14, 24}},
    {"table2", TABLE_2, OWN_HEADERS, .values = {-30, -10, 4, 21}},
    {"two_of_four", TWO_OF_FOUR, .sub_scales = FLOAT16_FOR_TWO},
    {"q6_k", HALVED_6, .sub_scales = SIGNED_BYTES, 1},
    {"q5_k", MINIMA_5, .sub_scales = SIX_BITS, 1},
    {"q4_k", MINIMA_4, .sub_scales = SIX_BITS, 1},
    {"q3_k", HALVED_3, .sub_scales = SIGNED_SIX_BITS, 1},
    {"q2_k", HALVED_MINIMA_2, .sub_scales = NIBBLES, 1, .multipliers = COUNTING},
    {"iq4_nl", WIDE_TABLE_4, .sub_scales = FLOAT16S, .values = IQ4_VALUES},
    {"iq4_xs", WIDE_TABLE_4, .sub_scales = SIGNED_SIX_BITS, 1, IQ4_VALUES},
    {"iq3_s", TABLE_4, .sub_scales = NIBBLES, 1, SIGNED_ODD, ODD},
    {"iq3_xxs", TABLE_4, .sub_scales = NIBBLES, 0.5f, {-31, -26, -22, -18, -14, -10, -6, -2, 2, 6, 10, 14, 18, 22, 26, 31}, ODD},
    {"iq2", WIDE_HALVED_TABLE_3, .sub_scales = NIBBLES, 0.125f, {-43, -25, -8, 0, 0, 8, 25, 43}, ODD},
    {"iq1_m", WIDE_HALVED_TABLE_3, .sub_scales = NIBBLES, 0.125f, {-9, -7, -1, 0, 0, 1, 7, 9}, ODD},
    {"iq1_s", TABLE_2, .sub_scales = NIBBLES, 0.125f, {-7, 0, 1, 9}, SIGNED_ODD},
    {"ternary", TABLE_2, .super_scale = 1, {-1, 0, 1, 2}},
    {"mxfp4", TABLE_4, .sub_scales = EXPONENTS, .values = FP4_VALUES},
    {"nvfp4", HALVED_TABLE_4, FLOAT_ROW_SCALES, FLOAT8S, .values = FP4_VALUES},
};

const Encoding *find_encoding(const char *name) {
  for (size_t i = 0; i < COUNT(encodings); i++)
    if (!strcmp(name, encodings[i].name)) return encodings + i;
  return NULL;
}

const Encoding *dense_encoding(const Encoding *encoding) {
  if (!is_sparse(encoding->layout)) return encoding;
  const Encoding *dense = encodings;
  while (dense->layout != dense_layout(encoding->layout)) dense++;
  return dense;
}

/* So that a test can hold Python's table against this one. NULL past the last. */
EXPORT const char *stillshape_encoding_name(size_t index) { return index < COUNT(encodings) ? encodings[index].name : NULL; }
