// The one inner loop: rows of floats times panels of 16 columns.
//
// A panel is `depth` runs of 16 values. Each output is a single chain of fused multiply-adds in
// order of depth, whatever tile it falls in, so no batch size or thread count can change its bits.
#pragma once

#include "simd.h"

// As many accumulators as the registers hold: rows for one panel, and rows for two at once.
constexpr int TALL_ROWS = LANES == 16 ? 12 : 6, WIDE_ROWS = LANES == 16 ? 12 : 2;

template <class W> struct Product {
  float* out;
  long out_stride;
  const float* x;
  long x_stride;
  const W* panels;
  int depth;
  bool add;    // carry on from what `out` holds
  long ahead;  // how many bytes past the weights in use to prefetch
};

template <int ROWS, int PANELS, class W> INLINE void tile(const Product<W>& p, int row, int panel) {
  float* out = p.out + row * p.out_stride + panel * WIDTH;
  const float* x = p.x + row * p.x_stride;
  const long depth = p.depth, x_stride = p.x_stride, out_stride = p.out_stride, ahead = p.ahead;
  const W* w = p.panels + panel * depth * WIDTH;

  Vec total[ROWS][PANELS];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < PANELS; c++)
      total[r][c] = p.add ? load(out + r * out_stride + c * WIDTH) : splat(0);
  // Unrolling this by hand makes GCC spill the accumulators, which costs a quarter of the speed.
  _Pragma("GCC unroll 2") for (long k = 0; k < depth; k++, w += WIDTH, x++)
    UNROLL for (int c = 0; c < PANELS; c++) {
      __builtin_prefetch((const char*)(w + c * depth * WIDTH) + ahead);
      Vec weights = load(w + c * depth * WIDTH);
      UNROLL for (int r = 0; r < ROWS; r++) total[r][c] = fused(splat(x[r * x_stride]), weights, total[r][c]);
    }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < PANELS; c++) store(out + r * out_stride + c * WIDTH, total[r][c]);
}

// Calls the tile that has exactly `rows` rows, at most ROWS.
template <int ROWS, int PANELS, class W> INLINE void tile_of(int rows, const Product<W>& p, int row, int panel) {
  if (rows == ROWS) tile<ROWS, PANELS>(p, row, panel);
  else if constexpr (ROWS > 1) tile_of<ROWS - 1, PANELS>(rows, p, row, panel);
}

template <class W> static void multiply(const Product<W>& p, int rows, int panels) {
  int panel = 0;
  // One row is bound by memory, and a core reads four streams a quarter faster than one.
  if (rows == 1)
    for (; panel + 4 <= panels; panel += 4) tile<1, 4>(p, 0, panel);
  if (rows <= WIDE_ROWS || WIDE_ROWS == TALL_ROWS)
    for (; panel + 2 <= panels; panel += 2)
      for (int row = 0; row < rows; row += WIDE_ROWS)
        tile_of<WIDE_ROWS, 2>(std::min(WIDE_ROWS, rows - row), p, row, panel);
  // Rows are shared out evenly: a last tile of one row would wait on its own latency.
  for (; panel < panels; panel++)
    for (int row = 0, tiles = (rows + TALL_ROWS - 1) / TALL_ROWS; tiles; tiles--) {
      int height = (rows - row + tiles - 1) / tiles;
      tile_of<TALL_ROWS, 1>(height, p, row, panel);
      row += height;
    }
}
