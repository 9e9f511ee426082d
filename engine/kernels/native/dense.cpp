// The operations that treat each row alone: embedding, RMS norm and the matrix product.
#include "ops.h"
#include "tile.h"

namespace {

constexpr int ROWS_PER_TASK = 16;
constexpr int BLOCK_ROWS = 48;  // few enough that their activations stay in the L2 cache
constexpr int PAIR = 2 * WIDTH;

template <class F> void each_row(Threads& threads, int rows, const F& with) {
  threads.each(ceil_div(rows, ROWS_PER_TASK), 1, [&](int task) {
    for (int row = task * ROWS_PER_TASK; row < std::min(rows, (task + 1) * ROWS_PER_TASK); row++) with(row);
  });
}

template <class W> void copy_column(const W* panels, int depth, int column, float* out) {
  const W* from = panels + long(column / WIDTH) * depth * WIDTH + slot<W>(column % WIDTH);
  for (int k = 0; k < depth; k++) out[k] = widen(from[k * WIDTH]);
}

void finish_row(const float* product, const Matrix& matrix, int pair, Finish finish, float* out) {
  Vec halves[2] = {load(product), load(product + WIDTH)};
  if (matrix.bias)
    for (int h = 0; h < 2; h++) halves[h] = halves[h] + load(matrix.bias + pair * PAIR + h * WIDTH);
  if (finish == GATED) {
    Vec silu = halves[0] / (splat(1) + exponential(splat(0) - halves[0]));
    return store(out + pair * WIDTH, silu * halves[1], matrix.columns - pair * WIDTH);
  }
  for (int h = 0, column = pair * PAIR; h < 2 && column < matrix.columns; h++, column += WIDTH) {
    int left = matrix.columns - column;
    store(out + column, finish == ADD ? load(out + column, left) + halves[h] : halves[h], left);
  }
}

template <class W>
void product(Threads& threads, int rows, const float* x, const W* panels, const Matrix& matrix, Finish finish,
             float* out) {
  const int pairs = ceil_div(matrix.columns, finish == GATED ? WIDTH : PAIR), depth = matrix.depth;
  const int together = rows == 1 ? 2 : 1, groups = ceil_div(pairs, together);
  const long ahead = rows == 1 ? 512 : 1024;  // measured: further ahead is slower, the more so with more streams
  // Neighbours are one stretch of memory, so claim several while that stays a short task.
  const int run = std::max(1, (1 << 17) / (depth * together * std::min(rows, BLOCK_ROWS)));
  threads.each(groups * ceil_div(rows, BLOCK_ROWS), run, [&](int task) {
    const int pair = task % groups * together, count = std::min(together, pairs - pair), width = count * PAIR;
    const int first = task / groups * BLOCK_ROWS, height = std::min(BLOCK_ROWS, rows - first);
    alignas(64) float block[BLOCK_ROWS * PAIR];
    const W* weights = panels + long(pair) * depth * PAIR;
    multiply<W>({block, width, x + long(first) * depth, depth, weights, depth, false, ahead}, height, 2 * count);
    for (int r = 0; r < height; r++)
      for (int i = 0; i < count; i++)
        finish_row(block + r * width + i * PAIR, matrix, pair + i, finish, out + long(first + r) * matrix.columns);
  });
}

}  // namespace

// The table is packed like any matrix, so tied embeddings are stored once.
void embed(Threads& threads, const Step& step, const Matrix& table, float* out) {
  typed(table, [&](auto* panels) {
    each_row(threads, step.num_tokens, [&](long row) {
      copy_column(panels, table.depth, step.token_ids[row], out + row * table.depth);
    });
  });
}

void norm_row(const float* x, const float* weight, float eps, int width, float* out) {
  Vec squares = splat(0);
  for (int j = 0; j < width; j += WIDTH) {
    Vec value = load(x + j, width - j);
    squares = fused(value, value, squares);
  }
  Vec scale = splat(1 / std::sqrt(sum(squares) / width + eps));
  for (int j = 0; j < width; j += WIDTH)
    store(out + j, load(x + j, width - j) * scale * load(weight + j, width - j), width - j);
}

void norm(Threads& threads, int rows, const float* x, const float* weight, float eps, int width, float* out) {
  each_row(threads, rows, [&](long row) { norm_row(x + row * width, weight, eps, width, out + row * width); });
}

void linear(Threads& threads, int rows, const float* x, const Matrix& matrix, Finish finish, float* out) {
  typed(matrix, [&](auto* panels) { product(threads, rows, x, panels, matrix, finish, out); });
}
