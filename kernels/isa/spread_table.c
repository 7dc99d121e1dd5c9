/* This runs when the library loads, on any processor, so it has a file without instruction set flags. */
#include "isa/spread_table.h"

SpreadTable spread_table;

__attribute__((constructor)) static void fill_spread_table(void) {
  for (int mask = 0; mask < 256; mask++) {
    const int count = spread_table.counts[mask] = (uint8_t)__builtin_popcount(mask);
    for (int bit = 0, rank = 0; bit < 8; rank += mask >> bit++ & 1) {
      spread_table.low[mask][bit] = mask >> bit & 1 ? (uint8_t)(8 - count + rank) : 0x80;
      spread_table.high[mask][bit] = mask >> bit & 1 ? (uint8_t)(8 + rank) : 0x80;
    }
  }
}
