/* Pick: the rows that need logits. */
#include <string.h>

#include "operators/operator.h"

enum { X, ROWS, LIVE };
static const Port inputs[] = {{"x", FLOAT_TENSOR}, {"rows", INT32_TENSOR}, {"live", INT32_TENSOR}};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

static void compute(Call *call, const void *settings) {
  (void)settings;
  const Tensor x = shaped_input(call, X), chosen = shaped_input(call, ROWS);
  require(call, chosen.rank == 1, "input rows must have rank 1");
  const size_t count = live_rows(call, LIVE, chosen.width);
  float *y = matrix_output(call, chosen.width, x.width);
  for (size_t i = 0; i < count && !call->fault; i++) {
    const int32_t row = ((const int32_t *)chosen.data)[i];
    if (require(call, row >= 0 && (size_t)row < x.rows, "row %d is outside the %zu rows", row, x.rows))
      memcpy(y + i * x.width, (const float *)x.data + (size_t)row * x.width, x.width * sizeof(float));
  }
}

const Operator pick_operator = {"Pick", inputs, outputs, COUNT(inputs), LIVE, 1, 0, NULL, compute};
