/* Byte shuffles that spread kept bytes over 16 places. For the mask bytes a and b, the shuffle is
 * spread_first[a] + spread_second[b]; an index with its top bit set gives zero. */
#pragma once

#include <stdint.h>

extern _Alignas(64) uint8_t spread_first[256][16], spread_second[256][16];
