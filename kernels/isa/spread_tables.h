/* Constants for the shuffles that spread a sparse block's kept bytes.
 *
 * A shuffle fills 16 places from 16 source bytes, and where the kept bytes lie in the source decides what its order
 * depends on. So two neighbouring runs of kept bytes are loaded as one, to meet at its middle. */
#pragma once

#include "kernels.h"

#if defined(__x86_64__)

/* Each is a vector of 32 bytes, whose halves shuffle apart. See x86_spread.h. */
typedef struct {
  _Alignas(32) uint8_t doubling[32]; /* takes each mask byte twice, into the half that it is for */
  uint8_t nibble_bits[32], nibble_shifts[32];
  uint8_t counts[32];    /* by nibble: its set bits */
  uint8_t totals[32];    /* in the low half, takes the last of every 4 bytes 4 times; in the high half, zeros */
  uint8_t places[4][32]; /* by bit and nibble: where the bit's byte is from the nibble's end, or far below if clear */
  uint8_t ones[32], zeros[2][32];
} SpreadTables;

#else

/* By mask byte: the order for a run that ends at byte 8, the order for one that begins there, and the run's length. */
typedef struct {
  _Alignas(64) uint8_t low[256][8];
  uint8_t high[256][8], counts[256];
} SpreadTables;

#endif

extern __attribute__((visibility("hidden"))) SpreadTables spread_tables;
