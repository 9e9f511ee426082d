// The operations of a decoder step. baton/engine/kernels/native_library.py mirrors these structs.
#pragma once

#include <cstdint>
#include <vector>

#include "simd.h"
#include "threads.h"

enum DataType : int32_t { FLOAT32, FLOAT16, BFLOAT16, INT8, FLOAT8, INT4, E8M0 };

// Which instructions multiply. For one type of data, all but FLOATS give the same bits.
enum Instructions : int32_t {
  FLOATS,    // float32 multiply-adds, on weights of any floating-point type
  PLAIN,     // bfloat16 or integer arithmetic in portable code, against which the others are checked
  WIDENING,  // integer multiplications that widen to 16 bits: AVX2, AVX512-BW or NEON
  DOT,       // dot-product instructions: AVX512-BF16, VNNI or Arm's SDOT
};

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
  int32_t pages_per_group;      // `pages` has that many for each group of layers
  const int32_t* state_reads;   // for each sequence, the slot of its recurrent state, or -1 for zeros
  const int32_t* state_writes;  // for each row, the slot for the state after it, or -1 for none
  const int32_t* rope_positions;  // for each row, its place in the table of rotations, or null if that is its position
  const int32_t* last_visible;    // for each row, the last position of its bidirectional image or its own, or null
};

enum Element : int32_t { FP8_ELEMENT = 1, INT8_ELEMENT, INT4_ELEMENT, FP4_ELEMENT };

// How the panels of a quantized checkpoint's matrix are stored: each is [byte of a column][16].
// A weight is (value - zero) * scale, as baton/engine/quantization/weight.py says.
struct Quantization {
  const void* scales;    // [panel][group][16]
  const uint8_t* zeros;  // alike, for integers
  const int32_t* order;  // the input that each step of depth multiplies, or null if they are in order
  int32_t element;       // 0 for any other matrix
  int32_t scale_dtype, group, depth;
};

// baton/engine/kernels/interface.py describes these.
enum ActivationKind : int32_t { SILU, GELU, CLAMPED_SWIGLU, SQUARED_RELU, EXACT_GELU };
struct Activation {
  int32_t kind;
  float alpha, limit;
};

// Panels of 16 columns. They are zero-padded to a multiple of 16 columns, and to a multiple of GROUP in depth.
struct Matrix {
  const void* panels;
  const float* bias;  // padded alike, or null
  int32_t dtype, depth, columns, instructions;
  const float* scales;  // a factor for each column, padded alike, or null
  Quantization quantization;
  Activation activation;  // for GATED and ACTIVATED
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
  ADD,        // add to what `out` holds
  GATED,      // panels alternate between gate and up; store activation(gate) * up
  ACTIVATED,  // store the activation of the result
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
  int32_t instructions;          // for a BFLOAT16 cache
  int32_t cache_group, chunk;    // the layer's group in the KV cache, and the size of its chunks, or 0
  int32_t unrotated;             // the last dimensions of a head, which have no RoPE
  int32_t normalizes_values;     // with an RMS norm that has no weights
  int32_t shares_kv;             // the input has only queries, and an earlier layer has written the cache
  int32_t sees_whole_images;     // the layer follows the step's `last_visible`
};

// The inputs of multi-head latent attention. Its cache is [page][token][latent, key's RoPE part].
struct LatentInputs {
  const float *queries, *query_ropes, *latents, *key_ropes;
  int32_t latent_size;
};

// baton/engine/kernels/interface.py describes a router's rule.
struct Router {
  Matrix matrix;
  const float *choice_bias, *expert_scales;  // either may be null
  int32_t top_k, is_sigmoid, renormalizes, num_groups, top_groups;
  float scale;
};

// The experts that this rank holds, which are `count` from `first` on.
struct Experts {
  const Matrix *up, *down;
  int32_t first, count, finish;
};

// A Gated DeltaNet layer. baton/engine/kernels/interface.py describes its inputs and its state.
struct GatedDelta {
  float* states;
  const float *taps, *decay_rates, *step_biases, *norm;
  int64_t slot_size;
  int32_t head_state_size, key_heads, value_heads, key_size, value_size;
  float eps;
};

enum Pointwise : int32_t {
  SUM,           // a + b
  SCALE,         // a * number
  SIGMOID_GATE,  // a * sigmoid(b), where b may have one column
  GELU_GATE,     // a * gelu(b)
  SOFT_CAP,      // number * tanh(a / number)
};

// One of several matrix multiplications that share the threads.
struct Matmul {
  int32_t rows;
  const float* x;
  const Matrix* matrix;
  float* out;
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
void layer_norm(Threads&, int rows, const float* x, const float* weight, const float* bias, float eps, int width,
                float* out);
void linear(Threads&, int rows, const float* x, const Matrix&, Finish, float* out);
void adapted_linear(Threads&, const Step&, int site, int rows, const float* x, const Matrix&, Finish, float* out);
void grouped_linear(Threads&, const std::vector<Matmul>&, Finish);
void head_linear(Threads&, int rows, const float* x, const Matrix* matrices, int heads, float* out);
void pointwise(Threads&, int rows, Pointwise, const float* a, int width, const float* b, int b_width, float number,
               float* out);
void route(Threads&, int rows, const float* x, const Router&, int32_t* chosen, float* weights);
void fused_moe(Threads&, int rows, const float* x, int top_k, const int32_t* chosen, const float* weights,
               const Experts&, float* out);
void attend_latent(Threads&, const Step&, const Attention&, const LatentInputs&, float* out);
void gated_delta(Threads&, const Step&, const GatedDelta&, const float* qkvz, const float* ba, float* out);
void attend(Threads&, const Step&, const Attention&, float* qkv, float* out);
int32_t sample(const float* logits, int count, const SamplingMetadata&);

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr int whole_panels(int count) { return ceil_div(count, WIDTH) * WIDTH; }

// Activations are quantized in groups of this many values, and so are 4-bit weights.
constexpr int GROUP = 32;

constexpr int whole_groups(int depth) { return ceil_div(depth, GROUP) * GROUP; }

template <class F> void each_row(Threads& threads, int rows, const F& with) {
  constexpr int ROWS_PER_TASK = 16;
  threads.each(ceil_div(rows, ROWS_PER_TASK), [&](int task) {
    for (int row = task * ROWS_PER_TASK; row < std::min(rows, (task + 1) * ROWS_PER_TASK); row++) with(row);
  });
}

// Applies RoPE to a head's first `size` dimensions. `angles` has the position's cosines and then its sines.
inline void rotate_half(float* head, const float* angles, int size) {
  const int half = size / 2;
  for (int d = 0; d < half; d++) {
    const float a = head[d], b = head[d + half];
    head[d] = a * angles[d] - b * angles[half + d];
    head[d + half] = b * angles[d] + a * angles[half + d];
  }
}

// Returns at least `count` floats of thread-local scratch space, which are valid until the thread calls this again.
inline float* scratch(size_t count) {
  thread_local std::vector<float> floats;
  if (floats.size() < count + WIDTH) floats.resize(count + WIDTH);
  return floats.data() + (-reinterpret_cast<uintptr_t>(floats.data()) % 64) / sizeof(float);
}
