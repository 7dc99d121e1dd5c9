/* This runs when the library loads, on any processor, so it has a file without instruction set flags. */
#include "isa/spread_table.h"

_Alignas(64) uint8_t spread_first[256][16], spread_second[256][16];

__attribute__((constructor)) static void fill_spread_tables(void) {
  for (int mask = 0; mask < 256; mask++) {
    uint8_t count = 0;
    for (int bit = 0; bit < 8; bit++)
      spread_first[mask][bit] = spread_second[mask][8 + bit] = mask >> bit & 1 ? count++ : 0x80;
    for (int bit = 0; bit < 8; bit++) spread_first[mask][8 + bit] = count;
  }
}
