// Draws a token without sorting the vocabulary.
//
// Top-k and top-p each come down to a cutoff: the lowest logit that stays. The token is where the
// running sum of the remaining weights, in order of id, passes the uniform number.
#include <functional>
#include <limits>
#include <queue>

#include "ops.h"

namespace {

struct Row {
  const float* logits;
  int count;
  float top, coldness;

  Vec at(int j) const { return load(logits + j, count - j, -INFINITY); }
  Vec weigh(Vec x, float cutoff) const {
    return where_at_least(x, cutoff, exponential((x - splat(top)) * splat(coldness)));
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

  double mass(float cutoff) const {
    double total = 0;
    each_run(cutoff, [&](int j) { total += sum(weigh(at(j), cutoff)); });
    return total;
  }

  float kth_largest(size_t k) const {
    std::priority_queue<float, std::vector<float>, std::greater<float>> best;
    float cutoff = std::numeric_limits<float>::lowest();  // skips what a grammar has ruled out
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
      below = band < 16 ? std::max(floor, top - 2 * band / coldness) : floor;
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

  int32_t draw(float cutoff, double uniform) const {
    double left = uniform * mass(cutoff);
    int run = 0;
    bool found = false;
    each_run(cutoff, [&](int j) {
      float weight = found ? 0 : sum(weigh(at(j), cutoff));
      if (weight == 0) return;
      run = j;
      found = left < weight;
      if (!found) left -= weight;
    });
    float weights[WIDTH];
    store(weights, weigh(at(run), cutoff));
    int32_t token = run;
    for (int j = 0; j < WIDTH && left >= 0; j++)
      if (weights[j] > 0) token = run + j, left -= weights[j];
    return token;
  }
};

}  // namespace

// Returns an id within the vocabulary even if the logits are not numbers.
int32_t sample(const float* logits, int count, const Draw& draw) {
  const float top = largest(logits, count);
  if (draw.temperature == 0 || !std::isfinite(top)) return (std::find(logits, logits + count, top) - logits) % count;
  const Row row{logits, count, top, 1 / draw.temperature};
  float cutoff = draw.top_k > 0 && draw.top_k < count ? row.kth_largest(draw.top_k) : -INFINITY;
  if (draw.top_p < 1) cutoff = row.nucleus(cutoff, draw.top_p);
  return row.draw(cutoff, draw.uniform);
}
