/* Rotation: each row's rotary cosines and sines, computed once for all layers. With no table, no length is built in. */
#include <math.h>

#include "operators/operator.h"

enum { POSITIONS, FREQUENCIES, LIVE };
static const Port inputs[] = {{"positions", INT32_TENSOR}, {"frequencies", FLOAT_TENSOR}, {"live", INT32_TENSOR}};
static const Port outputs[] = {{"y", FLOAT_TENSOR}};

typedef struct {
  size_t pairs;
  float scale;
  size_t offset; /* added to each position */
  const int32_t *positions;
  const float *frequencies;
  float *y;
} Job;

static void configure(Call *call, void *job) {
  *(Job *)job = (Job){.scale = float_attribute(call, "scale", 1), .offset = size_attribute(call, "offset", 0, 0)};
}

static void rotate_rows(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  for (size_t row = first; row < end; row++)
    for (size_t i = 0; i < job->pairs; i++) {
      /* The angle is rounded to float32, as it was when the model was trained. */
      const float angle = (float)(job->positions[row] + (int64_t)job->offset) * job->frequencies[i];
      job->y[2 * job->pairs * row + i] = cosf(angle) * job->scale;
      job->y[2 * job->pairs * row + job->pairs + i] = sinf(angle) * job->scale;
    }
}

static void plan(Call *call, const void *memory) {
  const Job *settings = memory;
  const Tensor positions = shaped_input(call, POSITIONS), frequencies = shaped_input(call, FREQUENCIES);
  require(call, positions.rank == 1 && frequencies.rank == 1, "both inputs must have rank 1");
  const size_t rows = live_rows(call, LIVE, positions.width), pairs = frequencies.width;
  const Job job = {pairs, settings->scale, settings->offset, positions.data, frequencies.data,
                   matrix_output(call, positions.width, 2 * pairs)};
  add_stage(call, (Stage){.tasks = rows, .job = &job, .run = rotate_rows}, sizeof job);
}

const Operator rotation_operator = {"Rotation", inputs, outputs, COUNT(inputs), LIVE, 1, sizeof(Job), configure, plan, NULL};
