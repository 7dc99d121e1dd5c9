/* A Spreader for the instruction sets that work nothing out ahead. */
#pragma once

#include "kernels.h"

typedef struct {
  const uint8_t *masks, *kept;
} Spreader;

INLINE Spreader start_spreading(const uint8_t *masks, const int bits) { return (Spreader){masks, masks + mask_bytes(bits)}; }
