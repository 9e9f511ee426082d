// The dot product of four bytes in each 32-bit lane, for each instruction set. Integer sums are exact, so all agree.
//
// Inputs are from -127 to 127. Weights are in that range too, or else from 0 to 15, which SMALL says. Each kind has:
//   prepare(w)      what to do once to a register of weights
//   OFFSET          by how much that has raised each weight, for the caller to take out of the sum again
//   add(sum, w, x)  sum + w . x
#pragma once

#include "simd.h"

struct AsStored {
  static constexpr int OFFSET = 0;
  INLINE Ints prepare(Ints w) { return w; }
};

template <bool SMALL> struct PlainDot : AsStored {
  INLINE Ints add(Ints sum, Ints w, Ints x) {
    UNROLL for (int shift = 0; shift < 32; shift += 8)
      sum += ((Ints)((Words)w << shift) >> 24) * ((Ints)((Words)x << shift) >> 24);
    return sum;
  }
};

#if defined(__AVX512BW__) || (defined(__AVX2__) && BATON_LANES == 8)

// The first factor must be unsigned, and two products must fit 16 bits. So a full-size weight gives its sign to x.
template <bool SMALL> struct WideningDot : AsStored {
  INLINE Ints add(Ints sum, Ints w, Ints x) {
#if BATON_LANES == 16
    __m512i a = (__m512i)w, b = (__m512i)x;
    if (!SMALL) b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), __m512i{}, b), a = _mm512_abs_epi8(a);
    return sum + (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1));
#else
    __m256i a = (__m256i)w, b = (__m256i)x;
    if (!SMALL) b = _mm256_sign_epi8(b, a), a = _mm256_abs_epi8(a);
    return sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1));
#endif
  }
};

// VNNI, whose first factor must be unsigned.
template <bool SMALL> struct InstructionDot {
  static constexpr int OFFSET = SMALL ? 0 : 128;
  INLINE Ints prepare(Ints w) { return SMALL ? w : (Ints)((Words)w ^ 0x80808080); }
  INLINE Ints add(Ints sum, Ints w, Ints x) {
#if BATON_LANES == 16
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#endif
    return sum;
  }
};

#elif defined(__aarch64__)

template <bool SMALL> struct WideningDot : AsStored {
  INLINE Ints add(Ints sum, Ints w, Ints x) {
    const int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (Ints)vpadalq_s16((int32x4_t)sum, pairs);
  }
};

template <bool SMALL> struct InstructionDot : AsStored {
  INLINE Ints add(Ints sum, Ints w, Ints x) {
#if defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
#else
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
#endif
  }
};

#else

template <bool SMALL> using WideningDot = PlainDot<SMALL>;
template <bool SMALL> using InstructionDot = PlainDot<SMALL>;

#endif
