// Activation functions. They use no library function, so every build gives the same bits.
#pragma once

#include "ops.h"

INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (splat(1) + exponential(splat(0) - of)); }
INLINE Vec sigmoid(Vec x) { return times_sigmoid(splat(1), x); }
INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }
INLINE Vec gelu(Vec x) { return times_sigmoid(x, x * fused(x * x, splat(0.0713548163f), splat(1.5957691216f))); }
INLINE Vec smaller(Vec a, Vec b) { return splat(0) - larger(splat(0) - a, splat(0) - b); }

// `exponential` turns a NaN into zero, so x * 0 carries it to the result.
INLINE Vec soft_cap(Vec x, float cap) {
  const Vec power = exponential(x * splat(2 / cap));
  return (power - splat(1)) / (power + splat(1)) * splat(cap) + x * splat(0);
}

// log(1 + e^x), from the series of artanh, whose argument is at most a third.
INLINE Vec softplus(Vec x) {
  const Vec power = exponential(smaller(x, splat(0) - x)), s = power / (splat(2) + power);
  Vec series = splat(0);
  for (int odd = 15; odd > 0; odd -= 2) series = fused(series, s * s, splat(2.0f / odd));
  return fused(series, s, larger(x, splat(0)));
}

INLINE Vec gated(Vec gate, Vec up, const Activation& activation) {
  if (activation.kind == SILU) return silu(gate) * up;
  if (activation.kind == GELU) return gelu(gate) * up;
  const Vec limit = splat(activation.limit);
  gate = smaller(gate, limit);
  const Vec clamped_up = larger(smaller(up, limit), splat(0) - limit);
  return times_sigmoid(gate, gate * splat(activation.alpha)) * (clamped_up + splat(1));
}

INLINE Vec squared_relu(Vec x) { return larger(x, splat(0)) * x; }

// GELU with the error function, by formula 7.1.26 of Abramowitz and Stegun, which is right to 1.5e-7.
INLINE Vec exact_gelu(Vec x) {
  const Vec size = larger(x, splat(0) - x), t = splat(1) / fused(size, splat(0.2316418883f), splat(1));
  Vec series = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = fused(series, t, splat(term));
  return fused(size * splat(-0.5f), series * t * exponential(x * x * splat(-0.5f)), larger(x, splat(0)));
}
