// The operations of a decoder step. baton/engine/kernels/native_library.py mirrors these structs.
#pragma once

#include <cstdint>
#include <vector>

#include "simd.h"
#include "threads.h"

enum DataType : int32_t { FLOAT32, FLOAT16, BFLOAT16, INT8, FLOAT8 };

struct LoRASegment;

// The tokens of all sequences in one step, end to end.
struct Step {
  int32_t num_tokens, num_outputs, num_sequences;
  const int32_t* token_ids;
  const int32_t* positions;
  const int32_t* output_rows;  // the rows whose logits are wanted
  const int32_t* row_starts;   // for each sequence, and one past the last
  const int32_t* page_starts;  // for each sequence, into `pages`
  const int32_t* pages;        // a page holds the keys and values of 16 tokens
  int32_t num_segments;
  const LoRASegment* segments;
};

// Panels of 16 columns, zero-padded in both directions to a multiple of 16.
struct Matrix {
  const void* panels;
  const float* bias;  // padded alike, or null
  int32_t dtype, depth, columns;
  const float* scales;  // the scale of each INT8 column, padded alike
};

// What a LoRA adapter adds to some columns of a linear layer: x * down * up.
struct LoRAUpdate {
  Matrix down, up;
  int32_t first_column;
};

// Neighbouring rows that use one adapter. A site is the index of one of the model's matrix multiplications.
struct LoRASegment {
  int32_t first_row, count;
  const int32_t* site_starts;  // into `updates`, for each site and one past the last
  const LoRAUpdate* updates;
};

enum Finish : int32_t {
  STORE,
  ADD,    // add to what `out` holds
  GATED,  // panels alternate between gate and up; store silu(gate) * up
};

// The cache is [page][kv head][keys, values]. Keys are one panel whose columns are the tokens.
// Values are panels over the head's dimensions (padded to 16), whose depth is the tokens.
struct Attention {
  void* cache;
  const float* rotations;  // [position][cosines, sines], or null
  const float* query_norm;  // both norms, or neither
  const float* key_norm;
  int32_t dtype, heads, kv_heads, head_size, window;  // window 0 means full attention
  float eps, scale, soft_cap;  // soft_cap 0 is none
  const float* sinks;          // for each head, or null
  float key_scale, value_scale;  // the cache holds keys and values divided by these
};

// `pack_sampling_metadata` in baton/engine/kernels/sampling.py writes this layout.
struct SamplingMetadata {
  uint64_t key;
  float temperature, top_p;
  int32_t top_k;
  float min_p;
};

void embed(Threads&, const Step&, const Matrix& table, float* out);
void norm_row(const float* x, const float* weight, float eps, int width, float* out);
void norm(Threads&, int rows, const float* x, const float* weight, float eps, int width, float* out);
void linear(Threads&, int rows, const float* x, const Matrix&, Finish, float* out);
void adapted_linear(Threads&, const Step&, int site, int rows, const float* x, const Matrix&, Finish, float* out);
void attend(Threads&, const Step&, const Attention&, float* qkv, float* out);
int32_t sample(const float* logits, int count, const SamplingMetadata&);

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr int whole_panels(int count) { return ceil_div(count, WIDTH) * WIDTH; }

// Calls `with` on the pointer, cast to the type it holds.
template <class F> inline void typed(const Matrix& matrix, const F& with) {
  if (matrix.dtype == BFLOAT16) with(static_cast<const BFloat*>(matrix.panels));
  else if (matrix.dtype == FLOAT16) with(static_cast<const Half*>(matrix.panels));
  else if (matrix.dtype == INT8) with(static_cast<const int8_t*>(matrix.panels));
  else with(static_cast<const float*>(matrix.panels));
}

// Returns at least `count` floats of thread-local scratch space, which are valid until the thread calls this again.
inline float* scratch(size_t count) {
  thread_local std::vector<float> floats;
  if (floats.size() < count + WIDTH) floats.resize(count + WIDTH);
  return floats.data() + (-reinterpret_cast<uintptr_t>(floats.data()) % 64) / sizeof(float);
}
