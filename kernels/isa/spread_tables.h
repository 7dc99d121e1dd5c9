/* Constants for the shuffles that spread a sparse block's kept bytes.
 *
 * A shuffle fills 16 places from 16 source bytes, and where the kept bytes lie in the source decides what its order
 * depends on. So two neighbouring runs of kept bytes are loaded as one, to meet at its middle. */
#pragma once

#include "kernels.h"

#if defined(__x86_64__)

/* Each is a vector of 32 bytes, whose halves shuffle apart. A byte of an order picks by its low 4 bits, and gives zero if
 * its top bit is set. Bit 6 is free, and in an even byte says whether the next one's top bit differs. */
typedef struct {
  _Alignas(32) uint8_t doubling[32]; /* takes each mask byte twice, into the half that it is for */
  uint8_t nibble_bits[32], nibble_shifts[32];
  uint8_t counts[32];      /* by nibble: its set bits */
  uint8_t totals[32];      /* in the low half, takes the last of every 4 bytes 4 times; in the high half, zeros */
  uint8_t evens[2][32];    /* by nibble: its first and its third byte of the order, less where its kept bytes end */
  uint8_t even_to_odd[32]; /* adds 1 to the pick, and carries bit 6 into the top bit */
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
