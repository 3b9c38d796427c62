// The vector operations for any processor that no other instruction set covers. On x86-64 they use
// SSE2, which every such processor has. portable.h documents them.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "csrc/cpu/isa/portable.h"

namespace jmo::cpu::baseline {

struct Isa : Portable<Isa, 16> {
#if defined(__SSE2__)
  static Floats sqrt(Floats x) { return _mm_sqrt_ps(x); }
  static Vec<double> sqrt(Vec<double> x) { return _mm_sqrt_pd(x); }

  template <class V>
  static V opaque(V x) {
    asm("" : "+x"(x));
    return x;
  }

  template <class I>
  static Vec<I> load_bytes(const uint8_t* source) {
    if constexpr (sizeof(I) == 4) {
      const __m128i bytes = _mm_cvtsi32_si128(read<int32_t>(source));
      return bit_cast<Vec<I>>(_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, __m128i{}), __m128i{}));
    } else {
      return Vec<I>{source[0], source[1]};
    }
  }

  static Words load_high_halves(const void* source) {
    const __m128i half_words = _mm_cvtsi64_si128(read<int64_t>(source));
    return bit_cast<Words>(_mm_unpacklo_epi16(__m128i{}, half_words));
  }

  static HalfWords high_halves(Words x) {
    const __m128i low = _mm_srai_epi32(bit_cast<__m128i>(x), 16);
    return bit_cast<HalfWords>(_mm_cvtsi128_si64(_mm_packs_epi32(low, low)));
  }
#endif
};

}  // namespace jmo::cpu::baseline
