// The SIMD vector type: sixteen floats, held in one, two or four registers.
//
// Every kernel is written against this one width and built with -ffp-contract=off, so the order of
// the arithmetic is the one in the source on every instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef BATON_LANES
#if defined(__AVX512F__)
#define BATON_LANES 16
#elif defined(__AVX2__)
#define BATON_LANES 8
#else
#define BATON_LANES 4
#endif
#endif

// Whether the dot-product instructions can be built. An older compiler comes with an assembler that lacks some of them.
#if __GNUC__ >= 11 || __clang_major__ >= 13
#define BATON_DOT_PRODUCTS 1
#else
#define BATON_DOT_PRODUCTS 0
#endif

#define INLINE static inline __attribute__((always_inline))
#define ALWAYS __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define EACH_PART UNROLL for (int i = 0; i < PARTS; i++)

constexpr int WIDTH = 16, LANES = BATON_LANES, PARTS = WIDTH / LANES;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

struct Vec { Floats part[PARTS]; };
struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };
struct Fp8 { uint8_t bits; };  // E4M3

template <class To> INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Floats spread(float x) { return x - Floats{}; }

INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && BATON_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#elif defined(__FMA__)
  for (int i = 0; i < LANES; i++) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }

INLINE float to_float(float x) { return x; }

INLINE float to_float(BFloat x) {
  uint32_t bits = uint32_t(x.bits) << 16;
  return read<float>(&bits);
}

// An infinity or a NaN has the largest exponent, which overflows in these multiplications and so stays non-finite.
INLINE float to_float(Half x) {
  uint32_t bits = uint32_t(x.bits & 0x8000) << 16 | uint32_t(x.bits & 0x7fff) << 13;
  return read<float>(&bits) * 0x1p112f * 0x1p112f * 0x1p-112f;
}

// Rounds to nearest even, and saturates.
INLINE void from_float(Half* to, float x) {
  float size = std::min(65504.0f, std::fabs(x)), shifted = size + 0.5f;
  uint32_t bits = read<uint32_t>(&size);
  uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  uint32_t subnormal = read<uint32_t>(&shifted) - 0x3f000000;
  to->bits = uint16_t((size < 0x1p-14f ? subnormal : normal) | (read<uint32_t>(&x) >> 16 & 0x8000));
}

// Converts to FP8 E4M3, whose largest value is 448. It rounds to nearest even, and saturates.
INLINE void from_float(Fp8* to, float x) {
  float size = std::min(448.0f, std::fabs(x)), shifted = size + 0x1p14f;
  uint32_t bits = read<uint32_t>(&size);
  uint32_t normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  uint32_t subnormal = read<uint32_t>(&shifted) - 0x46800000;
  to->bits = uint8_t((size < 0x1p-6f ? subnormal : normal) | (read<uint32_t>(&x) >> 24 & 0x80));
}

INLINE Vec splat(float x) {
  Vec v;
  EACH_PART v.part[i] = spread(x);
  return v;
}

INLINE Vec load(const float* from) {
  Vec v;
  EACH_PART v.part[i] = read<Floats>(from + i * LANES);
  return v;
}

INLINE Vec load(const Half* from) {
  Vec v;
#if defined(__AVX512F__)
  v.part[0] = _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__) && BATON_LANES == 8
  EACH_PART v.part[i] = _mm256_cvtph_ps(read<__m128i>(from + i * LANES));
#elif defined(__aarch64__)
  EACH_PART v.part[i] = vcvt_f32_f16(read<float16x4_t>(from + i * LANES));
#else
  EACH_PART for (int j = 0; j < LANES; j++) v.part[i][j] = to_float(from[i * LANES + j]);
#endif
  return v;
}

// Shifted into a half's fields, the bits of an E4M3 give its value divided by 256.
INLINE Vec load(const Fp8* from) {
  typedef int8_t Bytes __attribute__((vector_size(WIDTH)));
  typedef uint16_t Shorts __attribute__((vector_size(2 * WIDTH)));
  const Shorts moved = __builtin_convertvector(read<Bytes>(from), Shorts) << 7 & 0xbf80;
  Half halves[WIDTH];
  std::memcpy(halves, &moved, sizeof moved);
  Vec v = load(halves);
  EACH_PART v.part[i] *= 256;
  return v;
}

// Loads the first or the second of two neighbouring groups of 16 values.
template <class W> INLINE Vec load_of_pair(const W* pair, int second) { return load(pair + second * WIDTH); }

// Packed bfloat16 interleaves the two groups, so one shift or one mask converts a whole register to float.
INLINE Vec load_of_pair(const BFloat* pair, int second) {
  Vec v;
  if (second) asm("" : "+r"(pair));  // This forces a second load, because no register is free to keep the first.
  EACH_PART {
    Words words = read<Words>(pair + 2 * i * LANES);
    v.part[i] = (Floats)(second ? words & 0xffff0000 : words << 16);
  }
  return v;
}

// Where a panel stores lane j at depth k.
template <class W> inline long slot(long k, int j) { return k * WIDTH + j; }
template <> inline long slot<BFloat>(long k, int j) { return k / 2 * 2 * WIDTH + 2 * j + k % 2; }

INLINE void store(float* to, Vec v) {
  EACH_PART {
    Floats part = v.part[i];
    std::memcpy(to + i * LANES, &part, sizeof part);
  }
}

// Stores the same bits as `from_float` would.
INLINE void store(Half* to, Vec v) {
#if defined(__AVX2__) && (BATON_LANES == 8 || defined(__AVX512F__))
  EACH_PART {
    Floats size = (Floats)((Words)v.part[i] & 0x7fffffff);
    size = select(size < spread(65504), size, spread(65504));
    const Floats x = (Floats)((Words)size | ((Words)v.part[i] & 0x80000000));
#if BATON_LANES == 16
    const auto halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
    const auto halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#endif
    std::memcpy(to + i * LANES, &halves, sizeof halves);
  }
#else
  EACH_PART for (int j = 0; j < LANES; j++) from_float(to + i * LANES + j, v.part[i][j]);
#endif
}

INLINE void store(Fp8* to, Vec v) {
  EACH_PART for (int j = 0; j < LANES; j++) from_float(to + i * LANES + j, v.part[i][j]);
}

// Loads the first `count` lanes, or all sixteen if there are that many.
INLINE Vec load(const float* from, int count, float filler = 0) {
  if (count >= WIDTH) return load(from);
  float lanes[WIDTH];
  for (int j = 0; j < WIDTH; j++) lanes[j] = j < count ? from[j] : filler;
  return load(lanes);
}

INLINE void store(float* to, Vec v, int count) {
  if (count >= WIDTH) return store(to, v);
  float lanes[WIDTH];
  store(lanes, v);
  std::copy_n(lanes, count, to);
}

INLINE Vec operator+(Vec a, Vec b) { EACH_PART a.part[i] += b.part[i]; return a; }
INLINE Vec operator-(Vec a, Vec b) { EACH_PART a.part[i] -= b.part[i]; return a; }
INLINE Vec operator*(Vec a, Vec b) { EACH_PART a.part[i] *= b.part[i]; return a; }
INLINE Vec operator/(Vec a, Vec b) { EACH_PART a.part[i] /= b.part[i]; return a; }

INLINE Vec fused(Vec a, Vec b, Vec c) {
  EACH_PART c.part[i] = fused(a.part[i], b.part[i], c.part[i]);
  return c;
}

INLINE Vec larger(Vec a, Vec b) {
  EACH_PART a.part[i] = select(b.part[i] > a.part[i], b.part[i], a.part[i]);
  return a;
}

// `value` in the lanes where x >= limit, and zero in the others.
INLINE Vec where_at_least(Vec x, float limit, Vec value) {
  EACH_PART value.part[i] = select(x.part[i] >= spread(limit), value.part[i], Floats{});
  return value;
}

INLINE bool any_at_least(Vec x, float limit) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x.part[0], spread(limit), _CMP_GE_OQ);
#endif
  Ints hits{};
  EACH_PART hits |= x.part[i] >= spread(limit);
#if defined(__AVX2__) && BATON_LANES == 8
  return _mm256_movemask_ps((Floats)hits);
#endif
  uint64_t pairs[LANES / 2], any = 0;
  std::memcpy(pairs, &hits, sizeof hits);
  for (uint64_t pair : pairs) any |= pair;
  return any;
}

INLINE float sum(Vec v) {
  float lanes[WIDTH];
  store(lanes, v);
  UNROLL for (int half = WIDTH / 2; half; half /= 2)
    for (int j = 0; j < half; j++) lanes[j] += lanes[j + half];
  return lanes[0];
}

INLINE float largest(Vec v) {
  float lanes[WIDTH];
  store(lanes, v);
  return *std::max_element(lanes, lanes + WIDTH);
}

INLINE float largest(const float* values, int count) {
  Vec top = splat(-INFINITY);
  for (int j = 0; j < count; j += WIDTH) top = larger(top, load(values + j, count - j, -INFINITY));
  return largest(top);
}

// e^x to a few units in the last place. Below e^-60 it is exactly zero, which keeps masked keys out
// of every sum and subnormal numbers out of every multiplication.
INLINE Vec exponential(Vec v) {
  EACH_PART {
    Floats x = select(v.part[i] > spread(80), spread(80), v.part[i]);
    Floats rounder = spread(0x1.8p23f), shifted = fused(x, spread(1.44269504f), rounder);
    Floats n = shifted - rounder;
    Floats r = fused(n, spread(2.12194440e-4f), fused(n, spread(-0.693359375f), x));
    Floats series = spread(1.0f / 720);
    UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
      series = fused(series, r, spread(term));
    Floats scaled = (Floats)((Words)series + ((Words)shifted << 23));
    v.part[i] = select(x >= spread(-60), scaled, Floats{});
  }
  return v;
}
