/* Rotation: each row's rotary cosines and sines, computed once for all layers. With no table, no length is built in. */
#include <math.h>

#include "operators/operator.h"

enum { POSITIONS, FREQUENCIES, LIVE };
static const Port inputs[] = {{"positions", INT32_TENSOR}, {"frequencies", FLOAT_TENSOR}, {"live", INT32_TENSOR}};
static const Port outputs[] = {{"rotation", FLOAT_TENSOR}};

static void configure(Call *call, void *scale) { *(float *)scale = float_attribute(call, "scale", 1); }

static void compute(Call *call, const void *settings) {
  const float scale = *(const float *)settings;
  const Tensor positions = shaped_input(call, POSITIONS), frequencies = shaped_input(call, FREQUENCIES);
  require(call, positions.rank == 1 && frequencies.rank == 1, "both inputs must have rank 1");
  const size_t rows = live_rows(call, LIVE, positions.width), pairs = frequencies.width;
  float *y = matrix_output(call, positions.width, 2 * pairs);
  for (size_t row = 0; row < rows && !call->fault; row++)
    for (size_t i = 0; i < pairs; i++) {
      /* The angle is rounded to float32, as it was when the model was trained. */
      const float angle = (float)((const int32_t *)positions.data)[row] * ((const float *)frequencies.data)[i];
      y[2 * pairs * row + i] = cosf(angle) * scale;
      y[2 * pairs * row + pairs + i] = sinf(angle) * scale;
    }
}

const Operator rotation_operator = {"Rotation", inputs, outputs, COUNT(inputs), LIVE, 1, sizeof(float), configure, compute};
