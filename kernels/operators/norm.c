/* Norm: for the few norms whose result is more than one linear layer's input. */
#include "operators/operator.h"

enum { X, WEIGHT, BIAS, LIVE };
static const Port inputs[] = {{"x", FLOAT_TENSOR}, {"weight", FLOAT_TENSOR}, {"bias", FLOAT_TENSOR}, {"live", INT32_TENSOR}};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

static void configure(Call *call, void *settings) { *(Norm *)settings = norm_attributes(call); }

static void compute(Call *call, const void *settings) {
  const Tensor x = shaped_input(call, X);
  const Norm norm = norm_inputs(call, *(const Norm *)settings, WEIGHT, x.width);
  const size_t rows = live_rows(call, LIVE, x.rows);
  float *y = output_like(call, 0, &x, x.width);
  for (size_t row = 0; row < rows && !call->fault; row++)
    call->kernels->normalize(&norm, (const float *)x.data + row * x.width, y + row * x.width, x.width);
}

const Operator norm_operator = {"Norm", inputs, outputs, COUNT(inputs), BIAS, 1, sizeof(Norm), configure, compute};
