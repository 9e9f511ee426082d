// Paged attention: norm and rotate the new queries and keys, store keys and values, then attend.
//
// Keys and values are always read back from the cache, in order of position, and a key that a query
// cannot see weighs exactly zero. So a query's result does not depend on which others run with it.
#include "ops.h"
#include "tile.h"

namespace {

constexpr int PAGE = WIDTH;
constexpr int TASK_ROWS = 24;

// Neighbouring tokens of one sequence.
struct Span {
  int first_row, count;
  const int32_t* pages;
};

template <class W> struct Layer : Attention {
  const int group = heads / kv_heads;
  const int padded = ceil_div(head_size, WIDTH) * WIDTH;
  const long qkv_width = long(heads + 2 * kv_heads) * head_size;

  W* keys(int page, int head) const {
    return static_cast<W*>(cache) + (long(page) * kv_heads + head) * (head_size + padded) * PAGE;
  }
  W* values(int page, int head) const { return keys(page, head) + head_size * PAGE; }
  int first_seen(int position) const { return window ? std::max(0, position - window + 1) : 0; }

  void rotate(float* head, const float* weight, int position) const {
    if (weight) norm_row(head, weight, eps, head_size, head);
    const int half = head_size / 2;
    const float *cosines = rotations + long(position) * head_size, *sines = cosines + half;
    for (int d = 0; d < half; d++) {
      float a = head[d], b = head[d + half];
      head[d] = a * cosines[d] - b * sines[d];
      head[d + half] = b * cosines[d] + a * sines[d];
    }
  }

  void remember(const Step& step, const Span& span, int head, float* qkv) const {
    for (int row = span.first_row; row < span.first_row + span.count; row++) {
      const int position = step.positions[row], page = span.pages[position / PAGE], token = position % PAGE;
      float *key = qkv + row * qkv_width + (heads + head) * head_size, *value = key + kv_heads * head_size;
      rotate(key, key_norm, position);
      W *key_to = keys(page, head) + token, *value_to = values(page, head) + token * WIDTH;
      for (int d = 0; d < head_size; d++) narrow(key_to + d * PAGE, key[d]);
      for (int d = 0; d < padded; d++)
        narrow(value_to + d / WIDTH * WIDTH * PAGE + d % WIDTH, d < head_size ? value[d] : 0);
    }
  }

  // Turns scores[from..to) into weights, zeroes the rest of the row, and returns their sum.
  static float soften(float* scores, int length, int from, int to) {
    std::fill(scores, scores + from, -INFINITY);
    std::fill(scores + to, scores + length, -INFINITY);
    Vec top = splat(largest(scores, length)), total = splat(0);
    for (int j = 0; j < length; j += WIDTH) {
      Vec weights = exponential(load(scores + j) - top);
      store(scores + j, weights);
      total = total + weights;
    }
    return sum(total);
  }

  // All the query heads that share one kv head, for all the span's tokens.
  void attend(const Step& step, const Span& span, int head, const float* qkv, float* out) const {
    const int rows = span.count * group, start = step.positions[span.first_row], end = start + span.count;
    const int first_page = first_seen(start) / PAGE, pages = ceil_div(end, PAGE) - first_page;
    const int base = first_page * PAGE, length = pages * PAGE;
    const long stride = (pages | 1) * PAGE;  // odd in cache lines, so that rows fall in different sets
    const int32_t* page = span.pages + first_page;
    float *queries = scratch(rows * (2 * padded + stride + 1)), *mixed = queries + rows * padded;
    float *scores = mixed + rows * padded, *totals = scores + rows * stride;

    const float scale = 1 / std::sqrt(float(head_size));
    for (int r = 0; r < rows; r++) {
      float* query = queries + r * padded;
      const long row = span.first_row + r / group;
      std::copy_n(qkv + row * qkv_width + (head * group + r % group) * head_size, head_size, query);
      rotate(query, query_norm, start + r / group);
      for (int d = 0; d < head_size; d++) query[d] *= scale;
    }
    // Pages lie anywhere, so each product prefetches the same place in a later page.
    auto ahead = [&](int p) {
      return (keys(page[std::min(p + 2, pages - 1)], head) - keys(page[p], head)) * long(sizeof(W));
    };
    for (int p = 0; p < pages; p++)
      multiply<W>({scores + p * PAGE, stride, queries, padded, keys(page[p], head), head_size, false, ahead(p)},
                  rows, 1);
    for (int r = 0; r < rows; r++) {
      const int position = start + r / group;
      totals[r] = soften(scores + r * stride, length, first_seen(position) - base, position + 1 - base);
    }
    for (int p = 0; p < pages; p++) {
      // Past the last token a page holds leftovers, which even a weight of zero must not meet.
      const int tokens = std::min(PAGE, end - base - p * PAGE), panels = padded / WIDTH;
      const int at_once = tokens == PAGE ? panels : 1;
      for (int panel = 0; panel < panels; panel += at_once)
        multiply<W>({mixed + panel * WIDTH, padded, scores + p * PAGE, stride,
                     values(page[p], head) + panel * WIDTH * PAGE, tokens, p > 0, ahead(p)},
                    rows, at_once);
    }
    for (int r = 0; r < rows; r++) {
      float* to = out + ((long(span.first_row) + r / group) * heads + head * group + r % group) * head_size;
      for (int d = 0; d < head_size; d++) to[d] = mixed[r * padded + d] / totals[r];
    }
  }
};

template <class W> void run(Threads& threads, const Step& step, const Layer<W>& layer, float* qkv, float* out) {
  const int most = std::max(1, TASK_ROWS / layer.group);
  std::vector<Span> spans;
  for (int s = 0; s < step.num_sequences; s++)
    for (int row = step.row_starts[s], end = step.row_starts[s + 1]; row < end; row += most)
      spans.push_back({row, std::min(most, end - row), step.pages + step.page_starts[s]});

  const int count = int(spans.size()), tasks = count * layer.kv_heads;
  // With one span for each sequence, no task reads what another writes.
  const bool independent = count == step.num_sequences;
  if (!independent)
    threads.each(tasks, 8, [&](int task) { layer.remember(step, spans[task % count], task / count, qkv); });
  threads.each(tasks, 1, [&](int task) {
    const Span& span = spans[count - 1 - task % count];  // later tokens take longer, so they go first
    if (independent) layer.remember(step, span, task / count, qkv);
    layer.attend(step, span, task / count, qkv, out);
  });
}

}  // namespace

void attend(Threads& threads, const Step& step, const Attention& layer, float* qkv, float* out) {
  if (layer.dtype == FLOAT16) run(threads, step, Layer<Half>{layer}, qkv, out);
  else run(threads, step, Layer<float>{layer}, qkv, out);
}
