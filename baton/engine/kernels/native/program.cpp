// The library's C interface. A forward pass is recorded once, as a list of operations on fixed
// buffers, and each step then runs the whole list in one call. A model that runs its own code
// between the operations calls them one by one instead.
#include <functional>

#include "ops.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using Program = std::vector<std::function<void(Threads&, const Step&)>>;

static int rows(const Step& step, int outputs_only) { return outputs_only ? step.num_outputs : step.num_tokens; }

EXPORT Threads* baton_threads_new(const Core* cores, int count, void* table, int worker_id) {
  return new Threads(cores, count, table, uint16_t(worker_id));
}
EXPORT void baton_threads_free(Threads* threads) { delete threads; }
EXPORT uint64_t baton_borrowed_tasks(const Threads* threads) { return threads->borrowed_tasks(); }

EXPORT Program* baton_program_new() { return new Program; }
EXPORT void baton_program_free(Program* program) { delete program; }

EXPORT void baton_add_embed(Program* program, const Matrix* table, float* out) {
  program->push_back([=, table = *table](Threads& threads, const Step& step) { embed(threads, step, table, out); });
}

EXPORT void baton_add_norm(Program* program, int outputs_only, const float* x, const float* weight, float eps,
                           int width, float* out) {
  program->push_back([=](Threads& threads, const Step& step) {
    norm(threads, rows(step, outputs_only), x, weight, eps, width, out);
  });
}

EXPORT void baton_add_layer_norm(Program* program, const float* x, const float* weight, const float* bias, float eps,
                                 int width, float* out) {
  program->push_back([=](Threads& threads, const Step& step) {
    layer_norm(threads, step.num_tokens, x, weight, bias, eps, width, out);
  });
}

EXPORT void baton_add_linear(Program* program, int outputs_only, const float* x, const Matrix* matrix, Finish finish,
                             int site, float* out) {
  program->push_back([=, matrix = *matrix](Threads& threads, const Step& step) {
    if (int count = rows(step, outputs_only)) adapted_linear(threads, step, site, count, x, matrix, finish, out);
  });
}

EXPORT void baton_add_attention(Program* program, const Attention* layer, float* qkv, float* out) {
  program->push_back([=, layer = *layer](Threads& threads, const Step& step) {
    attend(threads, step, layer, qkv, out);
  });
}

EXPORT void baton_add_latent_attention(Program* program, const Attention* layer, const LatentInputs* in, float* out) {
  program->push_back([=, layer = *layer, in = *in](Threads& threads, const Step& step) {
    attend_latent(threads, step, layer, in, out);
  });
}

EXPORT void baton_add_gated_delta(Program* program, const GatedDelta* layer, const float* qkvz, const float* ba,
                                  float* out) {
  program->push_back([=, layer = *layer](Threads& threads, const Step& step) {
    gated_delta(threads, step, layer, qkvz, ba, out);
  });
}

EXPORT void baton_add_head_linear(Program* program, const float* x, const Matrix* matrices, int heads, float* out) {
  program->push_back([=](Threads& threads, const Step& step) {
    head_linear(threads, step.num_tokens, x, matrices, heads, out);
  });
}

EXPORT void baton_add_route(Program* program, const float* x, const Router* router, int32_t* chosen, float* weights) {
  program->push_back([=, router = *router](Threads& threads, const Step& step) {
    route(threads, step.num_tokens, x, router, chosen, weights);
  });
}

EXPORT void baton_add_fused_moe(Program* program, const float* x, int top_k, const int32_t* chosen,
                                const float* weights, const Experts* experts, float* out) {
  program->push_back([=, experts = *experts](Threads& threads, const Step& step) {
    fused_moe(threads, step.num_tokens, x, top_k, chosen, weights, experts, out);
  });
}

EXPORT void baton_add_pointwise(Program* program, int outputs_only, Pointwise kind, const float* a, int width,
                                const float* b, int b_width, float number, float* out) {
  program->push_back([=](Threads& threads, const Step& step) {
    if (int count = rows(step, outputs_only)) pointwise(threads, count, kind, a, width, b, b_width, number, out);
  });
}

EXPORT void baton_add_columns(Program* program, const float* first, int stride, int width, float* out) {
  program->push_back([=](Threads& threads, const Step& step) {
    each_row(threads, step.num_tokens, [&](long row) { std::copy_n(first + row * stride, width, out + row * width); });
  });
}

EXPORT void baton_add_outputs(Program* program, const float* x, int width, float* out) {
  program->push_back([=](Threads&, const Step& step) {
    for (long i = 0; i < step.num_outputs; i++)
      std::copy_n(x + long(step.output_rows[i]) * width, width, out + i * width);
  });
}

EXPORT void baton_run(Threads* threads, const Program* program, const Step* step) {
  Threads::Awake awake(*threads);
  for (const auto& operation : *program) operation(*threads, *step);
}

// The context of a step whose operations are called eagerly, one by one.
struct Calls {
  Threads::Awake awake;
  const Step step;
};

EXPORT Calls* baton_begin(Threads* threads, const Step* step) { return new Calls{Threads::Awake(*threads), *step}; }
EXPORT void baton_end(Calls* calls) { delete calls; }

EXPORT void baton_embed(Calls* calls, const Matrix* table, float* out) {
  embed(calls->awake.threads, calls->step, *table, out);
}

EXPORT void baton_norm(Calls* calls, int rows, const float* x, const float* weight, float eps, int width, float* out) {
  if (rows) norm(calls->awake.threads, rows, x, weight, eps, width, out);
}

EXPORT void baton_linear(Calls* calls, int site, int rows, const float* x, const Matrix* matrix, float* out) {
  if (rows) adapted_linear(calls->awake.threads, calls->step, site, rows, x, *matrix, STORE, out);
}

EXPORT void baton_attend(Calls* calls, const Attention* layer, float* qkv, float* out) {
  attend(calls->awake.threads, calls->step, *layer, qkv, out);
}

EXPORT void baton_attend_latent(Calls* calls, const Attention* layer, const LatentInputs* in, float* out) {
  attend_latent(calls->awake.threads, calls->step, *layer, *in, out);
}

EXPORT void baton_head_linear(Calls* calls, int rows, const float* x, const Matrix* matrices, int heads, float* out) {
  head_linear(calls->awake.threads, rows, x, matrices, heads, out);
}

EXPORT void baton_fused_moe(Calls* calls, int rows, const float* x, int top_k, const int32_t* chosen,
                            const float* weights, const Experts* experts, float* out) {
  fused_moe(calls->awake.threads, rows, x, top_k, chosen, weights, *experts, out);
}

EXPORT void baton_sample(Threads* threads, const float* logits, int count, int vocabulary,
                         const SamplingMetadata* metadata, int32_t* tokens) {
  auto one = [&](long row) { tokens[row] = sample(logits + row * vocabulary, vocabulary, metadata[row]); };
  if (count == 1) return one(0);
  Threads::Awake awake(*threads);
  threads->each(count, one);
}
