/* The kernels, written once. A file in isa/ includes types.h, defines the following, and includes this.
 *
 *   KERNELS, NAME             the table to define, and its name
 *   TILE_ROWS, FLOAT_ROWS     rows in a quantized and in a float tile, at most 6
 *   TILE_PANELS, ROW_PANELS   panels read together for many rows, and for one row (a multiple of the former)
 *   MANY_REGISTERS            whether there are 32 vector registers
 *   DIRECT_TILES              optional: direct_tiles.h in place of held_tiles.h, where a panel is two vectors
 *   PAIRED_TILES              optional: paired_tiles.h for many rows, with Arm's i8mm
 *   K_QUANT_ROWS              optional: k_quant_row.h for one row of Q4_K or Q5_K, on Arm
 *   SHIFTS_BYTES              optional: a shift of bytes is one instruction
 *   WIDENS_PANELS             optional, with widen_in_panel: one vector of 16 signed bytes, where widening all shares work
 *   SPLITS_PAIRS              optional, with multiply_add_pairs_twice: for two vectors, where parting their int16 shares work
 *   multiply_add, load_halves
 *   widen_bytes               LANES signed bytes, as Ints
 *   widen_pairs               twice as many, as two int16 in each lane
 *   repeat_sixteen            16 bytes, in every 16 of a vector
 *   shuffle_bytes             each byte of its second argument, which is under 16, picks one of those 16
 *   maximum                   gives its second argument if that is NaN
 *   multiply_add_pairs        adds to each lane its two int16 times two given int16
 *   quantize_blocks           `count` of PIECE_BLOCKS * 32 floats to InputBlocks `stride` apart, for weights of a layout
 *   Spreader, start_spreading the state for one sparse block, from its mask
 *   spread                    the block's next pair of 64-byte lines: the zero byte, XORed where the mask has a bit with
 *                             the next kept byte. After the last, `kept` is the block's end. It may read 16 bytes
 *                             before the kept bytes and 64 after
 *   dot_start, dot_step, dot_finish
 *                             the integer dot products that share a step. dot_step takes 8 inputs and two vectors of
 *                             unsigned weights, in which each lane holds 4 of one output
 *   dot_lanes                 the same for one vector of weights, where each lane has 4 inputs of its own
 *   BIASED_DOTS               optional: quantize_blocks adds the bits of ROUNDER to each correction. See weigh_dots
 *   WIDENING_GAIN             optional, with stays_short, load_widening_scales and dot_finish_scaled
 */
#include "generic/attention.h"
#include "generic/bandwidth.h"
#include "generic/embedding.h"
#include "generic/linear.h"
#include "generic/prepare.h"
#include "generic/recurrence.h"
#include "generic/rounding.h"

const Kernels KERNELS = {
    NAME,          widest_strip, normalize,     prepare,       multiply,     decode_row,     store,         attend,
    attend_span,   merge_spans,  warm_weights,  warm_cache,    add_scaled,   convolve,       prepare_scan,  advance_scan,
    finish_scan,   read_memory,  search_scales, round_weights, pack_int8,    round_to_table, sweep_columns,
};
