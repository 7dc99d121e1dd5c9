/* Shuffles that spread kept bytes over 16 places, by two bytes of a mask. The 16 source bytes are loaded so that the
 * first mask byte's end at their middle and the second's begin there. Each half then depends on its own byte alone. */
#pragma once

#include <stdint.h>

typedef struct {
  _Alignas(64) uint8_t low[256][8];
  uint8_t high[256][8], counts[256];
} SpreadTable;

extern __attribute__((visibility("hidden"))) SpreadTable spread_table;
