// The vector operations for x86-64 processors with AVX-512: its foundation, and the BW, DQ and VL
// extensions. portable.h documents them.
#pragma once

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "csrc/cpu/isa/portable.h"

namespace jmo::cpu::avx512 {

struct Isa : Portable<Isa, 64> {
  static constexpr int kRegisters = 32;
  static constexpr bool kFuses = true;
  static constexpr bool kEstimatesRsqrt = true;

  template <class M>
  static bool any(M condition) {
    return _mm512_movepi32_mask(bit_cast<__m512i>(condition)) != 0;
  }

  template <class M>
  static uint64_t lane_bits(M condition) {
    const auto x = bit_cast<__m512i>(condition);
    if constexpr (sizeof condition[0] == 1) return _mm512_movepi8_mask(x);
    if constexpr (sizeof condition[0] == 2) return _mm512_movepi16_mask(x);
    if constexpr (sizeof condition[0] == 4) return _mm512_movepi32_mask(x);
    return _mm512_movepi64_mask(x);
  }

  static Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  static Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static __m512d fused(__m512d a, __m512d b, __m512d c) { return _mm512_fmadd_pd(a, b, c); }
  static Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
  static __m512d sqrt(__m512d x) { return _mm512_sqrt_pd(x); }
  static Floats estimate_rsqrt(Floats x) { return _mm512_rsqrt14_ps(x); }

  template <int kBits>
  static Words rotate_left(Words x) {
    return bit_cast<Words>(_mm512_rol_epi32(bit_cast<__m512i>(x), kBits));
  }

  template <class V>
  static V opaque(V x) {
    asm("" : "+v"(x));
    return x;
  }

  static Floats load_quads(const float* source, size_t stride) {
    __m512 x = _mm512_castps128_ps512(read<__m128>(source));
    x = _mm512_insertf32x4(x, read<__m128>(source + stride), 1);
    x = _mm512_insertf32x4(x, read<__m128>(source + 2 * stride), 2);
    return _mm512_insertf32x4(x, read<__m128>(source + 3 * stride), 3);
  }

  static void store_quads(float* target, size_t stride, Floats x) {
    const auto put = [&](size_t i, __m128 quad) { std::memcpy(target + i * stride, &quad, 16); };
    put(0, _mm512_castps512_ps128(x));
    put(1, _mm512_extractf32x4_ps(x, 1));
    put(2, _mm512_extractf32x4_ps(x, 2));
    put(3, _mm512_extractf32x4_ps(x, 3));
  }

  template <class I>
  static Vec<I> load_bytes(const uint8_t* source) {
    if constexpr (sizeof(I) == 4) {
      return bit_cast<Vec<I>>(_mm512_cvtepu8_epi32(read<__m128i>(source)));
    } else {
      return bit_cast<Vec<I>>(_mm512_cvtepu8_epi64(_mm_cvtsi64_si128(read<int64_t>(source))));
    }
  }

  // This takes one shuffle, where widening and shifting would take two instructions.
  static Words load_high_halves(const void* source) {
    const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return bit_cast<Words>(_mm512_maskz_permutexvar_epi16(
        0xaaaaaaaa, bit_cast<__m512i>(order), _mm512_castsi256_si512(read<__m256i>(source))));
  }

  static HalfWords high_halves(Words x) {
    return bit_cast<HalfWords>(_mm512_cvtepi32_epi16(bit_cast<__m512i>(x >> 16)));
  }

  static void store_high_halves(void* target, Words first, Words second) {
    const __m512i packed =
        _mm512_packus_epi32(bit_cast<__m512i>(first >> 16), bit_cast<__m512i>(second >> 16));
    const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    _mm512_storeu_si512(target, _mm512_permutexvar_epi64(order, packed));
  }

  static Floats load_f16(const void* source) { return _mm512_cvtph_ps(read<__m256i>(source)); }

  static HalfWords round_to_f16(Floats x) {
    return bit_cast<HalfWords>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace jmo::cpu::avx512
