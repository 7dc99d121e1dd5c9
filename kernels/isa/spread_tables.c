/* This runs when the library loads, on any processor, so it has a file without instruction set flags. Being out of the
 * compiler's sight also keeps it from building the constants anew inside the loops. */
#include "isa/spread_tables.h"

SpreadTables spread_tables;

__attribute__((constructor)) static void fill_spread_tables(void) {
  SpreadTables *const tables = &spread_tables;
#if defined(__x86_64__)
  for (int i = 0; i < 32; i++) {
    const int high = i / 16, at = i % 16;
    tables->doubling[i] = (uint8_t)(at / 4 * 4 + 2 * high + at / 2 % 2);
    tables->nibble_bits[i] = i % 2 ? 0xF0 : 0x0F;
    tables->nibble_shifts[i] = i % 2 ? 16 : 1;
    tables->counts[i] = (uint8_t)__builtin_popcount(at);
    tables->totals[i] = (uint8_t)(high ? 0x80 : at | 3);
    for (int bit = 0; bit < 4; bit += 2) {
      const int even = at >> bit & 1, odd = at >> (bit + 1) & 1;
      /* One before the odd place's pick, plus 16. With the end added that is 15 to 31, so no carry reaches bit 6. */
      const int pick = (high ? 15 : 31) - __builtin_popcount(at >> (bit + 1));
      tables->evens[bit / 2][i] = (uint8_t)(pick | (even ^ odd) << 6 | !even << 7);
    }
    tables->even_to_odd[i] = 0x41;
    tables->ones[i] = 1;
    tables->zeros[0][i] = zero_byte(8);
    tables->zeros[1][i] = zero_byte(4);
  }
#else
  for (int mask = 0; mask < 256; mask++) {
    const int count = tables->counts[mask] = (uint8_t)__builtin_popcount(mask);
    for (int bit = 0, rank = 0; bit < 8; rank += mask >> bit++ & 1) {
      tables->low[mask][bit] = mask >> bit & 1 ? (uint8_t)(8 - count + rank) : 0x80;
      tables->high[mask][bit] = mask >> bit & 1 ? (uint8_t)(8 + rank) : 0x80;
    }
  }
#endif
}
