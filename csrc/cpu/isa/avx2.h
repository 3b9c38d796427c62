// The vector operations for x86-64 processors with AVX2, FMA and F16C. portable.h documents them.
#pragma once

#include <immintrin.h>

#include "csrc/cpu/isa/portable.h"

namespace jmo::cpu::avx2 {

struct Isa : Portable<Isa, 32> {
  static constexpr bool kFuses = true;
  static constexpr bool kEstimatesRsqrt = true;
  static constexpr bool kShufflesBytes = true;
#if defined(__clang__)
  // With only 16 registers, Clang would otherwise broadcast each constant again before each use.
  static constexpr bool kPinsConstants = true;
#endif

  template <class M>
  static bool any(M condition) {
    return _mm256_movemask_ps(bit_cast<__m256>(condition)) != 0;
  }

  template <class M>
  static uint64_t lane_bits(M condition) {
    const auto x = bit_cast<__m256i>(condition);
    if constexpr (sizeof condition[0] == 1) return static_cast<uint32_t>(_mm256_movemask_epi8(x));
    if constexpr (sizeof condition[0] == 4) return _mm256_movemask_ps(bit_cast<__m256>(x));
    if constexpr (sizeof condition[0] == 8) return _mm256_movemask_pd(bit_cast<__m256d>(x));
    return _mm_movemask_epi8(
        _mm_packs_epi16(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
  }

  static Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static __m256d fused(__m256d a, __m256d b, __m256d c) { return _mm256_fmadd_pd(a, b, c); }
  static Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
  static __m256d sqrt(__m256d x) { return _mm256_sqrt_pd(x); }
  static Floats estimate_rsqrt(Floats x) { return _mm256_rsqrt_ps(x); }

  template <class V>
  static V opaque(V x) {
    asm("" : "+x"(x));
    return x;
  }

  static Floats load_quads(const float* source, size_t stride) {
    return _mm256_set_m128(read<__m128>(source + stride), read<__m128>(source));
  }

  static void store_quads(float* target, size_t stride, Floats x) {
    const __m128 low = _mm256_castps256_ps128(x), high = _mm256_extractf128_ps(x, 1);
    std::memcpy(target, &low, sizeof low);
    std::memcpy(target + stride, &high, sizeof high);
  }

  template <class I>
  static Vec<I> load_bytes(const uint8_t* source) {
    if constexpr (sizeof(I) == 4) {
      return bit_cast<Vec<I>>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(source))));
    } else {
      return bit_cast<Vec<I>>(_mm256_cvtepu8_epi64(_mm_cvtsi32_si128(read<int32_t>(source))));
    }
  }

  static Words load_high_halves(const void* source) {
    const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(source));
    const __m256i order = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706,  //
                                            -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
    return bit_cast<Words>(_mm256_shuffle_epi8(twice, order));
  }

  static HalfWords high_halves(Words x) {
    const __m256i order = _mm256_set1_epi64x(0x0f0e0b0a07060302);
    const __m256i packed = _mm256_shuffle_epi8(bit_cast<__m256i>(x), order);
    return bit_cast<HalfWords>(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0b1000)));
  }

  static void store_high_halves(void* target, Words first, Words second) {
    const __m256i packed =
        _mm256_packus_epi32(bit_cast<__m256i>(first >> 16), bit_cast<__m256i>(second >> 16));
    const __m256i half_words = _mm256_permute4x64_epi64(packed, 0b11011000);
    std::memcpy(target, &half_words, sizeof half_words);
  }

  static Floats load_f16(const void* source) { return _mm256_cvtph_ps(read<__m128i>(source)); }

  static HalfWords round_to_f16(Floats x) {
    return bit_cast<HalfWords>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace jmo::cpu::avx2
