// The microkernel of every floating-point matrix multiplication: rows of floats times panels of 16 columns.
//
// A panel is `depth` runs of 16 values. Each output is a single chain of fused multiply-adds in
// order of depth, whatever tile it falls in, so no batch size or thread count can change its bits.
#pragma once

#include <type_traits>

#include "bfloat_pairs.h"
#include "simd.h"

// A tile of accumulators, which stay in registers.
template <int ROWS, int PANELS> struct Tile {
  Vec total[ROWS][PANELS];

  // Starts from zero, or from what `store_to` has left.
  ALWAYS explicit Tile(const float* from = nullptr, long panel_stride = 0) {
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int c = 0; c < PANELS; c++) total[r][c] = from ? load(from + c * panel_stride + r * WIDTH) : splat(0);
  }

  // Accumulates at most 16 steps of depth. `x` is [row][16], so that one register addresses all of it; with one for
  // each row, the compiler spills. `panel(c)` gives weights, and `prefetch(k)` is called at every other depth.
  template <class Panel, class Prefetch>
  ALWAYS void add(const float* x, long depth, const Panel& panel, const Prefetch& prefetch) {
    long k = 0;
    _Pragma("GCC unroll 1") for (; k + 2 <= depth; k += 2) {
      prefetch(k);
      add_one(x, panel, k, 0);
      add_one(x, panel, k, 1);
    }
    if (k < depth) add_one(x, panel, k, 0);
  }

  // Stores the sums as [panel][row][16], which is the input layout of the next matrix multiplication.
  ALWAYS void store_to(float* out, long panel_stride) const {
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int c = 0; c < PANELS; c++) store(out + c * panel_stride + r * WIDTH, total[r][c]);
  }

 private:
  template <class Panel> ALWAYS void add_one(const float* x, const Panel& panel, long k, int second) {
    using W = std::decay_t<decltype(*panel(0))>;
    Vec weights[PANELS];
    UNROLL for (int c = 0; c < PANELS; c++) weights[c] = load_of_pair(panel(c) + k * WIDTH, second);
    UNROLL for (int r = 0; r < ROWS; r++) {
      const Vec value = splat_word(x + r * WIDTH + k + second);
      UNROLL for (int c = 0; c < PANELS; c++) total[r][c] = multiply_add<W>(value, weights[c], total[r][c]);
    }
  }
};

template <int N> using Constant = std::integral_constant<int, N>;

// The position of a tile. `passes` tiles cover the same panels, and this one is number `pass` among them.
struct Spot { int row, panel, pass, passes; };

template <int ROWS, int PANELS, class F> INLINE void tile_of(int rows, const Spot& spot, const F& with) {
  if (rows == ROWS) with(Constant<ROWS>{}, Constant<PANELS>{}, spot);
  else if constexpr (ROWS > 1) tile_of<ROWS - 1, PANELS>(rows, spot, with);
}

// Covers rows and panels with tiles of at most this size, calling `with(height, width, spot)` for each.
template <int ROWS, int PANELS, class F> INLINE void each_tile(int rows, int panels, const F& with, int panel = 0) {
  const int passes = (rows + ROWS - 1) / ROWS;
  for (; panel + PANELS <= panels; panel += PANELS)
    for (int pass = 0, row = 0; pass < passes; pass++) {
      // Rows are shared out evenly: a last tile of one row would wait on its own latency.
      const int height = (rows - row + passes - pass - 1) / (passes - pass);
      tile_of<ROWS, PANELS>(height, {row, panel, pass, passes}, with);
      row += height;
    }
  if constexpr (PANELS > 1)
    if (panel < panels) each_tile<ROWS, 1>(rows, panels, with, panel);
}

// Calls `each_tile` with the largest tile that fits the registers. AVX-512 has room for 24 sums, in rows of PANELS.
// Plain bfloat16 arithmetic needs registers for unpacking, and gets small tiles.
template <int PANELS, class W, class F> INLINE void cover(int rows, int panels, const F& with) {
  if constexpr (std::is_same_v<W, Pair<false>>) each_tile<3, 1>(rows, panels, with);
  else if constexpr (LANES == 16) each_tile<24 / PANELS, PANELS>(rows, panels, with);
  else if (rows <= 2) each_tile<2, 2>(rows, panels, with);
  else each_tile<6, 1>(rows, panels, with);
}
