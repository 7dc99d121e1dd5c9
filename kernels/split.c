/* How work is cut into tasks for so many threads. No cut changes a result. Large tasks run fastest, so work is cut
 * finer only while the threads have too few to share them out evenly. */
#include "kernels.h"

enum { TASKS_PER_THREAD = 4, LEAST_BAND_ROWS = 16, ROWS_TOGETHER = 6 /* so that few rows are left over from whole tiles */ };

static bool too_few(size_t tasks, size_t threads) { return threads > 1 && tasks < TASKS_PER_THREAD * threads; }

static LinearSplit cut(size_t rows, size_t band_rows, size_t panels, size_t strip_panels) {
  band_rows = divide_up(rows, divide_up(rows, band_rows)); /* the same number of bands, evened out */
  band_rows = smaller(rows, divide_up(band_rows, ROWS_TOGETHER) * ROWS_TOGETHER);
  const size_t strips = divide_up(panels, strip_panels);
  return (LinearSplit){strips, divide_up(panels, strips), divide_up(rows, band_rows), band_rows};
}

LinearSplit stillshape_split_linear(size_t rows, size_t outputs, size_t widest_strip, size_t threads) {
  const size_t panels = divide_up(outputs, PANEL);
  size_t band_rows = smaller(rows, MOST_BAND_ROWS), strip_panels = widest_strip;
  for (;;) {
    const LinearSplit split = cut(rows, band_rows, panels, strip_panels);
    if (!too_few(split.strips * split.bands, threads)) return split;
    if (band_rows >= 2 * LEAST_BAND_ROWS)
      band_rows /= 2;
    else if (strip_panels > 1)
      strip_panels /= 2;
    else
      return split;
  }
}

bool stillshape_splits_context(size_t tiles, size_t spans, size_t threads) {
  return spans > tiles && too_few(tiles, threads);
}
