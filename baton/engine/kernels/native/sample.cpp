// Samples a token by the rule of baton/engine/kernels/sampling.py, without sorting the vocabulary.
//
// Min-p, top-k and top-p each come down to a cutoff: the lowest logit that stays. Of the tokens that
// stay, the one whose scaled logit plus Gumbel noise is largest wins. A cheap upper bound on the
// noise rules out nearly all of them, so only a few need its logarithms.
#include <functional>
#include <limits>
#include <queue>

#include "ops.h"

namespace {

constexpr float NOISE_RANGE = 26;  // the noise is always between -3 and 23

INLINE Words mix(Words words) {
  words = (words ^ words >> 16) * 0x85ebca6b;
  words = (words ^ words >> 13) * 0xc2b2ae35;
  return words ^ words >> 16;
}

// The uniform numbers of the 16 tokens from `first` on.
INLINE Vec uniforms(uint64_t key, int first) {
  static constexpr uint32_t LANE_IDS[WIDTH] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Vec v;
  EACH_PART {
    const Words bits = mix(mix(read<Words>(LANE_IDS + i * LANES) + uint32_t(key + first)) ^ uint32_t(key >> 32));
    v.part[i] = (__builtin_convertvector((Ints)(bits >> 1), Floats) + 0.5f) * 0x1p-31f;
  }
  return v;
}

inline double noise(float uniform) { return -std::log(-std::log1p(-double(std::min(uniform, 1 - 0x1p-24f)))); }

// The noise is below -log(uniform), and a float's bits, read as an integer, never overstate its logarithm.
INLINE Vec noise_bound(Vec v) {
  EACH_PART v.part[i] = 88.04f - __builtin_convertvector((Ints)v.part[i], Floats) * (0.69314718f * 0x1p-23f);
  return v;
}

struct Row {
  const float* logits;
  int count;
  float top, inv_temperature;

  Vec at(int j) const { return load(logits + j, count - j, -INFINITY); }
  Vec weigh(Vec x, float cutoff) const {
    return where_at_least(x, cutoff, exponential((x - splat(top)) * splat(inv_temperature)));
  }

  // Calls `with(j)` for each run of 16 that has a logit at or above `cutoff`, which may rise meanwhile.
  template <class F> void each_run(const float& cutoff, const F& with) const {
    for (int j = 0; j < count; j += WIDTH)
      if (any_at_least(at(j), cutoff)) with(j);
  }

  template <class F> void each_logit(const float& cutoff, const F& with) const {
    each_run(cutoff, [&](int first) {
      for (int j = first; j < std::min(count, first + WIDTH); j++)
        if (logits[j] >= cutoff) with(logits[j]);
    });
  }

  int32_t first_largest() const {
    int run = 0;
    while (run + WIDTH < count && !any_at_least(at(run), top)) run += WIDTH;
    return (std::find(logits + run, logits + count, top) - logits) % count;
  }

  double mass(float cutoff) const {
    double total = 0;
    each_run(cutoff, [&](int j) { total += sum(weigh(at(j), cutoff)); });
    return total;
  }

  float kth_largest(size_t k) const {
    std::priority_queue<float, std::vector<float>, std::greater<float>> best;
    float cutoff = std::numeric_limits<float>::lowest();  // This skips the tokens that a grammar has masked.
    each_logit(cutoff, [&](float logit) {
      best.push(logit);
      if (best.size() > k) best.pop();
      if (best.size() == k) cutoff = best.top();
    });
    return cutoff;
  }

  // Sorts only the band of logits in which the nucleus ends.
  float nucleus(float floor, float top_p) const {
    const double wanted = top_p * mass(floor);
    double total = 0;
    float above = INFINITY, below = top;
    for (int band = 1; below > floor; band++) {
      below = band < 16 ? std::max(floor, top - 2 * band / inv_temperature) : floor;
      double reached = mass(below);
      if (reached >= wanted) break;
      total = reached;
      above = below;
    }
    std::vector<float> band;
    each_logit(below, [&](float logit) {
      if (logit < above) band.push_back(logit);
    });
    std::sort(band.begin(), band.end(), std::greater<float>());
    for (float logit : band)
      if ((total += weigh(splat(logit), floor).part[0][0]) >= wanted) return logit;
    return below;
  }

  int32_t gumbel_max(float cutoff, uint64_t key) const {
    const float floor = std::max(cutoff, top - NOISE_RANGE / inv_temperature);
    int32_t winner = 0;
    double best = -INFINITY;
    each_run(floor, [&](int first) {
      const Vec scaled = (at(first) - splat(top)) * splat(inv_temperature), uniform = uniforms(key, first);
      const Vec bound = scaled + noise_bound(uniform);
      if (!any_at_least(bound, best)) return;
      float lanes[3][WIDTH];
      store(lanes[0], scaled), store(lanes[1], uniform), store(lanes[2], bound);
      for (int j = 0; j < std::min(WIDTH, count - first); j++)
        if (lanes[2][j] >= best && logits[first + j] >= floor)
          if (const double score = lanes[0][j] + noise(lanes[1][j]); score > best) best = score, winner = first + j;
    });
    return winner;
  }
};

}  // namespace

// Returns an id within the vocabulary even if the logits are not numbers.
int32_t sample(const float* logits, int count, const SamplingMetadata& params) {
  const float top = largest(logits, count);
  const Row row{logits, count, top, 1 / params.temperature};
  if (params.temperature == 0 || !std::isfinite(top)) return row.first_largest();
  float cutoff = params.min_p > 0 ? top + params.temperature * std::log(params.min_p) : -INFINITY;
  if (params.top_k > 0 && params.top_k < count) cutoff = std::max(cutoff, row.kth_largest(params.top_k));
  if (params.top_p < 1) cutoff = row.nucleus(cutoff, params.top_p);
  return row.gumbel_max(cutoff, params.key);
}
