/* One row of a packed matrix, as floats. */
#pragma once

#include "generic/blocks.h"

INLINE void decode_in_layout(const Matrix *matrix, size_t row, size_t inputs, float *y, const Layout layout) {
  const Encoding *encoding = matrix->encoding;
  const int lane = (int)(row % LANES), output = (int)(row % PANEL) - lane;
  Reader reader = open_panel(matrix, row / PANEL, inputs);
  if (!is_quantized(layout)) {
    for (size_t k = 0, at = (size_t)output; k < inputs; k++, at += PANEL)
      y[k] = load_halves(reader.at + at * 2)[lane];
    return;
  }
  const size_t depth = divide_up(inputs, BLOCK);
  const float row_scale = load_row_scales(reader.end, output, encoding)[lane];
  Header header;
  for (size_t index = 0; index < depth; index++, reader.at += block_bytes(layout)) {
    if (index % SUPERBLOCK == 0)
      reader.at += read_header(reader.at, encoding, blocks_in_stretch(index, depth, layout), &header, layout, NO_PREFETCH);
    const Block block = {reader.at, &header, index % SUPERBLOCK, load_table(encoding, layout)};
    for (size_t group = 0, k = index * BLOCK; group < GROUPS; group++) {
      const int step = (int)group * steps_in_block(layout) / GROUPS;
      const float size = load_steps(&block, output, step, layout)[lane] * row_scale;
      const float minimum = has_minima(layout) ? load_minima(&block, output, step, layout)[lane] : 0;
      const uint32_t four = group_values(&block, output, (int)group, layout)[lane];
      for (int i = 0; i < 4 && k < inputs; i++) y[k++] = (float)((int)(four >> 8 * i & 0xFF) - value_offset(layout)) * size + minimum;
    }
  }
}

/* An embedder's tables get loops of their own, since its layers are small beside them. */
static void decode_row(const Matrix *matrix, size_t row, size_t inputs, float *y) {
  const Layout layout = matrix->encoding->layout;
  if (layout == FLOAT32)
    for (size_t k = 0, at = row / PANEL * inputs * PANEL + row % PANEL; k < inputs; k++, at += PANEL)
      memcpy(y + k, matrix->data + at * sizeof(float), sizeof(float));
  else if (layout == INT8)
    decode_in_layout(matrix, row, inputs, y, INT8);
  else
    decode_in_layout(matrix, row, inputs, y, layout);
}
