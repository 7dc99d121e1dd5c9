/* ShortConv: each channel's own causal convolution over a few positions. Its place is a ring of its last inputs. */
#include <string.h>

#include "operators/cache.h"

enum { WEIGHT = OWN_PORTS, BIAS, LIVE };
static const Port inputs[] = {CACHE_PORTS, {"weight", FLOAT_TENSOR}, {"bias", FLOAT_TENSOR}, {"live", INT32_TENSOR}};
static const Port outputs[] = {{"y", FLOAT_TENSOR}, {"cache", UINT8_TENSOR}};

enum { TASK_CHANNELS = 256 };

typedef struct {
  const Kernels *kernels;
  size_t place_index, width;
  Convolution convolution;
  Place place;
  const float *x;
  float *y;
} Job;

static void configure(Call *call, void *memory) {
  Job *job = memory;
  job->kernels = call->kernels;
  job->place_index = size_attribute(call, "place", 0, 0);
  job->convolution.taps = size_attribute(call, "taps", 1, -1);
  job->convolution.activation = activation_attribute(call);
  require(call, job->convolution.taps <= MOST_TAPS, "taps is past the limit of %d", MOST_TAPS);
}

static float *kept_input(const Job *job, Run run, size_t position) {
  return place_in(&job->place, run.slot) + position % job->place.capacity * job->width;
}

/* Some channels of one run. No other task touches those, so this one also moves the ring on. */
static void convolve_run(const Job *job, Run run, size_t channel) {
  const size_t width = job->width, taps = job->convolution.taps, count = smaller(TASK_CHANNELS, width - channel);
  const float *x = job->x + run.first_row * width;
  for (size_t row = 0; row < run.rows; row++) {
    const float *seen[MOST_TAPS];
    for (size_t age = 0; age < taps; age++)
      seen[age] = age <= row ? x + (row - age) * width : age <= run.start + row ? kept_input(job, run, run.start + row - age) : NULL;
    job->kernels->convolve(&job->convolution, seen, width, channel, count, job->y + (run.first_row + row) * width);
  }
  for (size_t row = run.rows - smaller(run.rows, job->place.capacity); row < run.rows; row++)
    memcpy(kept_input(job, run, run.start + row) + channel, x + row * width + channel, count * sizeof(float));
}

static void convolve_runs(const void *memory, size_t first, size_t end, Scratch scratch) {
  (void)scratch;
  const Job *job = memory;
  const size_t each_run = divide_up(job->width, TASK_CHANNELS);
  for (size_t task = first; task < end; task++)
    convolve_run(job, job->place.runs[task / each_run], task % each_run * TASK_CHANNELS);
}

static void plan(Call *call, const void *settings) {
  Job job = *(const Job *)settings;
  const Tensor x = shaped_input(call, X);
  job.width = x.width;
  job.x = x.data;
  job.convolution.weight = sized_input(call, WEIGHT, job.convolution.taps * x.width);
  job.convolution.bias = sized_input(call, BIAS, x.width);
  job.y = output_like(call, 0, &x, x.width);
  job.place = bind_place(call, job.place_index, 0, 0, &x, live_rows(call, LIVE, x.rows));
  require(call, job.place.position_bytes == x.width * sizeof(float) && job.place.capacity + 1 >= job.convolution.taps,
          "its place must hold %zu rows of x", job.convolution.taps - 1);
  const size_t tasks = job.place.run_count * divide_up(x.width, TASK_CHANNELS);
  add_stage(call, (Stage){.tasks = tasks, .job = &job, .run = convolve_runs}, sizeof job);
}

const Operator short_conv_operator = {"ShortConv", inputs, outputs, COUNT(inputs), BIAS, 2, sizeof(Job), configure, plan, NULL};
