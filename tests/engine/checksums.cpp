// Runs every kernel on fixed pseudo-random data, and prints a checksum of each result's bits.
#include <cstdio>
#include <random>

#include "ops.h"

static std::mt19937 generator;

static std::vector<float> floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = float(generator() % 4001) / 1000 - 2;
  return values;
}

static void print(const char* name, const std::vector<float>& values) {
  uint64_t hash = 0;
  for (float value : values) hash = hash * 1000003 + read<uint32_t>(&value);
  std::printf("%s %016llx\n", name, (unsigned long long)hash);
}

int main() {
  static uint64_t table[16];
  Core cores[] = {{0, -1, 1}, {1, -1, 1}};
  Threads threads(cores, 2, table, 1);
  Threads::Awake awake(threads);
  const int depth = 70, columns = 45, room = 96;

  auto weights = floats(whole_panels(depth) * room), bias = floats(room), scales = floats(room);
  std::vector<int8_t> integers(weights.size());
  std::vector<Half> halves(weights.size());
  std::vector<BFloat> bfloats(weights.size());
  for (size_t i = 0; i < weights.size(); i++) {
    from_float(&halves[i], weights[i]);
    bfloats[i].bits = read<uint32_t>(&weights[i]) >> 16;
    integers[i] = int8_t(weights[i] * 63);
  }
  const void* panels[] = {weights.data(), halves.data(), bfloats.data(), integers.data()};
  for (int dtype : {FLOAT32, FLOAT16, BFLOAT16, INT8})
    for (Finish finish : {STORE, ADD, GATED})
      for (int rows : {1, 2, 3, 5, 6, 7, 11, 12, 13, 61}) {
        auto x = floats(rows * depth), out = floats(rows * columns);
        Matrix matrix{panels[dtype], bias.data(), dtype, depth, columns, dtype == INT8 ? scales.data() : nullptr};
        linear(threads, rows, x.data(), matrix, finish, out.data());
        print("linear", out);
      }

  const int32_t site_starts[] = {0, 1};
  const LoRAUpdate update{{halves.data(), nullptr, FLOAT16, depth, 5, scales.data()},
                      {bfloats.data(), nullptr, BFLOAT16, 5, 30, nullptr}, 7};
  const LoRASegment run{2, 50, site_starts, &update};
  for (Finish finish : {STORE, GATED}) {
    auto x = floats(61 * depth), out = floats(61 * columns);
    const Step adapted{61, 0, 0, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, 1, &run};
    const Matrix matrix{weights.data(), nullptr, FLOAT32, depth, columns, nullptr};
    adapted_linear(threads, adapted, 0, 61, x.data(), matrix, finish, out.data());
    print("adapted", out);
  }

  auto x = floats(20 * depth);
  norm(threads, 20, x.data(), bias.data(), 1e-5f, depth, x.data());
  print("norm", x);

  const int tokens = 50, heads = 6, kv_heads = 2, size = 40;
  std::vector<int32_t> positions(tokens);
  for (int i = 0; i < tokens; i++) positions[i] = i;
  const int32_t row_starts[] = {0, tokens}, page_starts[] = {0}, pages[] = {2, 0, 3, 1};
  const Step step{tokens, 0, 1, nullptr, positions.data(), nullptr, row_starts, page_starts, pages, 0, nullptr};
  for (int dtype : {FLOAT32, FLOAT16, FLOAT8})
    for (int window : {0, 19}) {
      auto qkv = floats(tokens * (heads + 2 * kv_heads) * size), out = floats(tokens * heads * size);
      auto cache = floats(4 * kv_heads * 16 * (size + 48)), rotations = floats(tokens * size);
      Attention layer{cache.data(), rotations.data(), &bias[0], &bias[size], dtype, heads, kv_heads, size, window,
                      1e-5f, 0.16f, window ? 2.0f : 0.0f, window ? scales.data() : nullptr, window ? 0.3f : 1, 1.5f};
      attend(threads, step, layer, qkv.data(), out.data());
      print("attention", out);
    }

  auto logits = floats(1003);
  for (int i = 0; i < 20; i++) {
    const SamplingMetadata params{0x9e3779b97f4a7c15u * i, 0.5f, i % 2 ? 0.8f : 1, i % 3 * 50, i % 5 * 0.1f};
    std::printf("sample %d\n", sample(logits.data(), 1003, params));
  }
}
