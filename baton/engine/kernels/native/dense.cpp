// The operations that treat each row alone: embedding, norms, and matrix multiplication with LoRA.
#include <utility>

#include "activations.h"
#include "product.h"

namespace {

// Weights are read from memory once for this many rows. Threads take different blocks where they can, which keeps
// their activations in their own caches.
constexpr int BLOCK_ROWS = 120;
constexpr int LORA_ROWS = 48, SMALL_PANELS = 12;

// The epilogue for one panel of the result, or two if it is gated: it applies the scales, the bias and `finish`. If
// `extra` is not null, it has LoRA's updates to the gate and up rows, which are added first.
void finish_panel(int rows, float* result, const Matrix& matrix, int panel, Finish finish, const float* extra,
                  float* out) {
  for (int p = 0; p < (finish == GATED ? 2 : 1); p++) {
    auto each = [&](const float* columns, const auto& with) ALWAYS {
      const Vec values = load(columns + (panel + p) * WIDTH);
      for (float *row = result + p * rows * WIDTH, *end = row + rows * WIDTH; row < end; row += WIDTH)
        store(row, with(load(row), values));
    };
    if (matrix.scales) each(matrix.scales, [](Vec x, Vec scale) ALWAYS { return x * scale; });
    if (matrix.bias) each(matrix.bias, [](Vec x, Vec bias) ALWAYS { return x + bias; });
  }
  const long stride = matrix.columns, column = (finish == GATED ? panel / 2 : panel) * WIDTH, left = stride - column;
  for (int i = 0; extra && i < 2 * rows; i++) {
    float* row = result + (i % 2 * rows + i / 2) * WIDTH;
    store(row, load(row) + load(extra + i * stride + column, left));
  }
  auto each = [&](const auto& with) ALWAYS {
    for (int r = 0; r < rows; r++) store(out + r * stride + column, with(r, load(result + r * WIDTH)), left);
  };
  if (finish == STORE) each([](int, Vec x) ALWAYS { return x; });
  else if (finish == ADD) each([&](int r, Vec x) ALWAYS { return load(out + r * stride + column, left) + x; });
  else if (finish == ACTIVATED && matrix.activation.kind == EXACT_GELU)
    each([](int, Vec x) ALWAYS { return exact_gelu(x); });
  else if (finish == ACTIVATED) each([](int, Vec x) ALWAYS { return squared_relu(x); });
  else each([&](int r, Vec x) ALWAYS { return gated(x, load(result + (rows + r) * WIDTH), matrix.activation); });
}

std::atomic<uint64_t> num_matmuls{0};

// A matrix multiplication, cut into tasks of a block of rows and a few panels.
class MatmulTasks {
 public:
  MatmulTasks(const Matmul& matmul, Finish finish, const float* extra)
      : rows(matmul.rows), x(matmul.x), matrix(*matmul.matrix), out(matmul.out), finish(finish), extra(extra) {}

  int count() const { return groups * blocks; }

  void run(int task) const {
    const int panel = task % groups * together, count = std::min(together, panels - panel);
    const long first = task / groups * long(rows) / blocks, height = (task / groups + 1L) * rows / blocks - first;
    // A thread's next task is usually on the same rows.
    thread_local std::pair<uint64_t, long> arranged;
    float* inputs = scratch(height * arranged_depth(matrix));
    if (std::exchange(arranged, {number, first}) != std::pair{number, first})
      product.arrange(height, x + first * matrix.depth, matrix, inputs);
    alignas(64) float block[2 * TILE_PANELS * BLOCK_ROWS * WIDTH];
    product.multiply(height, inputs, matrix, panel, count, block);
    for (int p = 0; p < count; p += step)
      finish_panel(height, block + p * height * WIDTH, matrix, panel + p, finish,
                   extra ? extra + 2 * first * matrix.columns : nullptr, out + first * matrix.columns);
  }

 private:
  const int rows;
  const float* const x;
  const Matrix& matrix;
  float* const out;
  const Finish finish;
  const float* const extra;
  const Product product = product_for(matrix);
  const uint64_t number = ++num_matmuls;
  const int step = finish == GATED ? 2 : 1, panels = ceil_div(matrix.columns, WIDTH) * step;
  const int together = rows == 1 ? 4 : LANES < 16 ? 2 : step * TILE_PANELS, groups = ceil_div(panels, together);
  const int blocks = ceil_div(rows, BLOCK_ROWS);
};

void matmul(Threads& threads, int rows, const float* x, const Matrix& matrix, Finish finish, const float* extra,
            float* out) {
  const MatmulTasks tasks({rows, x, &matrix, out}, finish, extra);
  threads.each(tasks.count(), [&](int task) { tasks.run(task); });
}

// A matrix multiplication on one thread, for at most LORA_ROWS rows. `inputs` is scratch space for them. The result is
// added to `out`, whose rows have `width` floats.
void add_small_matmul(int rows, const float* x, const Matrix& matrix, float* inputs, float* out, long width) {
  const Product product = product_for(matrix);
  product.arrange(rows, x, matrix, inputs);
  for (int panel = 0, panels = ceil_div(matrix.columns, WIDTH); panel < panels; panel += SMALL_PANELS) {
    const int count = std::min(SMALL_PANELS, panels - panel);
    alignas(64) float block[SMALL_PANELS * LORA_ROWS * WIDTH];
    product.multiply(rows, inputs, matrix, panel, count, block);
    for (int p = 0; p < count; p++) {
      const int column = (panel + p) * WIDTH, left = matrix.columns - column;
      const Vec scale = matrix.scales ? load(matrix.scales + column) : splat(1);
      for (int r = 0; r < rows; r++) {
        float* to = out + r * width + column;
        store(to, fused(load(block + (p * rows + r) * WIDTH), scale, load(to, left)), left);
      }
    }
  }
}

struct LoRATask {
  const LoRAUpdate* update;
  long first_row;
  int rows;
};

std::vector<LoRATask> lora_tasks(const Step& step, int site) {
  std::vector<LoRATask> tasks;
  for (const LoRASegment* segment = step.segments; site >= 0 && segment < step.segments + step.num_segments; segment++)
    for (int u = segment->site_starts[site]; u < segment->site_starts[site + 1]; u++)
      for (int done = 0; done < segment->count; done += LORA_ROWS)
        tasks.push_back({segment->updates + u, segment->first_row + done, std::min(LORA_ROWS, segment->count - done)});
  return tasks;
}

void apply_lora(Threads& threads, const std::vector<LoRATask>& tasks, const float* x, float* out, long width) {
  threads.each(int(tasks.size()), [&](int task) {
    const auto& [update, first_row, rows] = tasks[task];
    const Matrix &down = update->down, &up = update->up;
    const long room = long(rows) * whole_groups(std::max(down.depth, up.depth));
    float *inputs = scratch(room + rows * down.columns), *middle = inputs + room;
    std::fill_n(middle, rows * down.columns, 0.0f);
    add_small_matmul(rows, x + first_row * down.depth, down, inputs, middle, down.columns);
    add_small_matmul(rows, middle, up, inputs, out + first_row * width + update->first_column, width);
  });
}

}  // namespace

// The table is packed like any matrix, so tied embeddings are stored once.
void embed(Threads& threads, const Step& step, const Matrix& table, float* out) {
  const Product product = product_for(table);
  each_row(threads, step.num_tokens, [&](long row) {
    const int token = step.token_ids[row];
    float* to = out + row * table.depth;
    product.copy_column(table, token, to);
    for (int k = 0; table.scales && k < table.depth; k++) to[k] *= table.scales[token];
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
    store(out + j, load(x + j, width - j) * scale * (weight ? load(weight + j, width - j) : splat(1)), width - j);
}

void norm(Threads& threads, int rows, const float* x, const float* weight, float eps, int width, float* out) {
  each_row(threads, rows, [&](long row) { norm_row(x + row * width, weight, eps, width, out + row * width); });
}

void layer_norm(Threads& threads, int rows, const float* x, const float* weight, const float* bias, float eps,
                int width, float* out) {
  each_row(threads, rows, [&](long row) {
    const float* from = x + row * width;
    float* to = out + row * width;
    Vec total = splat(0);
    for (int j = 0; j < width; j += WIDTH) total = total + load(from + j, width - j);
    const Vec mean = splat(sum(total) / width);
    for (int j = 0; j < width; j += WIDTH) store(to + j, load(from + j, width - j) - mean, width - j);
    norm_row(to, weight, eps, width, to);
    for (int j = 0; j < width; j += WIDTH)
      store(to + j, load(to + j, width - j) + load(bias + j, width - j), width - j);
  });
}

void linear(Threads& threads, int rows, const float* x, const Matrix& matrix, Finish finish, float* out) {
  matmul(threads, rows, x, matrix, finish, nullptr, out);
}

void grouped_linear(Threads& threads, const std::vector<Matmul>& matmuls, Finish finish) {
  std::vector<MatmulTasks> all;
  std::vector<int> starts{0};
  for (const Matmul& each : matmuls) starts.push_back(starts.back() + all.emplace_back(each, finish, nullptr).count());
  if (all.empty()) return;
  threads.each(starts.back(), [&](int task) {
    const long index = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
    all[index].run(task - starts[index]);
  });
}

// Multiplies each head of each row by that head's matrix.
void head_linear(Threads& threads, int rows, const float* x, const Matrix* matrices, int heads, float* out) {
  const long depth = matrices->depth, columns = matrices->columns;
  thread_local std::vector<float> by_head;
  by_head.resize(heads * rows * (depth + columns));
  float *inputs = by_head.data(), *outputs = inputs + heads * rows * depth;
  std::vector<Matmul> matmuls;
  for (long h = 0; h < heads; h++)
    matmuls.push_back({rows, inputs + h * rows * depth, matrices + h, outputs + h * rows * columns});
  each_row(threads, rows, [&](long row) {
    for (long h = 0; h < heads; h++)
      std::copy_n(x + (row * heads + h) * depth, depth, inputs + (h * rows + row) * depth);
  });
  grouped_linear(threads, matmuls, STORE);
  each_row(threads, rows, [&](long row) {
    for (long h = 0; h < heads; h++)
      std::copy_n(outputs + (h * rows + row) * columns, columns, out + (row * heads + h) * columns);
  });
}

void pointwise(Threads& threads, int rows, Pointwise kind, const float* a, int width, const float* b, int b_width,
               float number, float* out) {
  each_row(threads, rows, [&](long row) {
    for (int j = 0; j < width; j += WIDTH) {
      const Vec x = load(a + row * width + j, width - j);
      const Vec y = !b ? splat(number) : b_width == 1 ? splat(b[row]) : load(b + row * width + j, width - j);
      Vec result;
      if (kind == SUM) result = x + y;
      else if (kind == SCALE) result = x * y;
      else if (kind == SIGMOID_GATE) result = times_sigmoid(x, y);
      else if (kind == GELU_GATE) result = x * gelu(y);
      else result = soft_cap(x, number);
      store(out + row * width + j, result, width - j);
    }
  });
}

// A linear layer with LoRA. Site -1 is one that no adapter changes.
void adapted_linear(Threads& threads, const Step& step, int site, int rows, const float* x, const Matrix& matrix,
                    Finish finish, float* out) {
  const std::vector<LoRATask> tasks = lora_tasks(step, site);
  if (tasks.empty() || finish != GATED) {
    linear(threads, rows, x, matrix, finish, out);
    if (!tasks.empty()) apply_lora(threads, tasks, x, out, matrix.columns);
    return;
  }
  thread_local std::vector<float> extra;
  extra.assign(2L * rows * matrix.columns, 0);
  apply_lora(threads, tasks, x, extra.data(), 2 * matrix.columns);
  matmul(threads, rows, x, matrix, finish, extra.data(), out);
}
