// The operations that an instruction set must provide, written in the compilers' generic vector
// extensions for any width. Each instruction set's header derives a struct named Isa from Portable,
// and redefines whichever operations it can do faster.
//
// The build compiles simd/ and the families once for each instruction set, with that set's flags,
// into the namespace that JMO_ISA names. Code in that namespace must not call inline functions or
// templates that are defined outside it. The linker keeps one copy of those for the whole library,
// and could pick a copy that the processor cannot run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace jmo::cpu::JMO_ISA {

template <class T, size_t N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};

template <class To, class From>
To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
V read(const void* source) {
  V result;
  std::memcpy(&result, source, sizeof result);
  return result;
}

template <class M, class V>
V select(M condition, V yes, V no) {
  return condition ? yes : no;
}

template <class Set, size_t kBytes>
struct Portable {
  static constexpr size_t kVectorBytes = kBytes;
  // The processor has this many vector registers.
  static constexpr int kRegisters = 16;
  // If this is set, fused() is one instruction.
  static constexpr bool kFuses = false;
  // If this is set, any shuffle of the bytes within each word is one instruction.
  static constexpr bool kShufflesBytes = false;
  // If this is set, larger() and smaller() give NaN if either operand is NaN.
  static constexpr bool kKeepsNans = false;
  // If this is set, loops run faster when their constants go through opaque().
  static constexpr bool kPinsConstants = false;
  // If this is set, estimate_rsqrt() gives 1 / sqrt(x) to 11 bits, far faster than a division.
  static constexpr bool kEstimatesRsqrt = false;

  template <class T>
  using Vec = typename VectorOf<T, kBytes / sizeof(T)>::Type;
  using Floats = Vec<float>;
  using Words = Vec<uint32_t>;
  using HalfWords = typename VectorOf<uint16_t, kBytes / sizeof(float)>::Type;

  template <class M>
  static bool any(M condition) {
    const auto words = bit_cast<Vec<uint64_t>>(condition);
    uint64_t bits = words[0];
    for (size_t i = 1; i < kBytes / sizeof bits; ++i) bits |= words[i];
    return bits != 0;
  }

  // Returns one bit for each lane of a comparison's result, whatever the width of the lanes.
  template <class M>
  static uint64_t lane_bits(M condition) {
    // Each lane of a 64-bit word keeps only the bit for its place, and one multiplication adds
    // those bits up in the top lane.
    constexpr size_t kWidth = 8 * sizeof condition[0], kCount = 64 / kWidth;
    uint64_t places = 0, ones = 0, bits = 0;
    for (size_t i = 0; i < kCount; ++i) {
      places |= uint64_t{1} << (i * kWidth + i);
      ones |= uint64_t{1} << (i * kWidth);
    }
    const auto words = bit_cast<Vec<uint64_t>>(condition) & places;
    for (size_t i = 0; i < kBytes / 8; ++i)
      bits |= words[i] * ones >> (64 - kWidth) << (i * kCount);
    return bits;
  }

  // If either operand is NaN, these two functions return b.
  static Floats larger(Floats a, Floats b) { return a > b ? a : b; }
  static Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

  // Returns a * b + c, rounded once. Without an instruction for it, this makes a library call for
  // each lane.
  template <class V>
  static V fused(V a, V b, V c) {
    for (size_t lane = 0; lane < kBytes / sizeof a[0]; ++lane) {
      if constexpr (sizeof a[0] == 4) {
        c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
      } else {
        c[lane] = __builtin_fma(a[lane], b[lane], c[lane]);
      }
    }
    return c;
  }

  template <class V>
  static V sqrt(V x) {
    for (size_t lane = 0; lane < kBytes / sizeof x[0]; ++lane) x[lane] = __builtin_sqrt(x[lane]);
    return x;
  }

  static Floats estimate_rsqrt(Floats x) { return 1 / Set::sqrt(x); }

  template <int kBits>
  static Words rotate_left(Words x) {
    return x << kBits | x >> (32 - kBits);
  }

  // Returns x, but hides from the compiler how it was computed.
  template <class V>
  static V opaque(V x) {
    asm("" : "+m"(x));
    return x;
  }

  // Loads groups of four lanes, each of which lies `stride` elements after the one before.
  static Floats load_quads(const float* source, size_t stride) {
    Floats x;
    for (size_t i = 0; i < kBytes / 16; ++i) {
      std::memcpy(reinterpret_cast<char*>(&x) + 16 * i, source + i * stride, 16);
    }
    return x;
  }

  static void store_quads(float* target, size_t stride, Floats x) {
    for (size_t i = 0; i < kBytes / 16; ++i) {
      std::memcpy(target + i * stride, reinterpret_cast<const char*>(&x) + 16 * i, 16);
    }
  }

  // The next functions convert 8-bit and 16-bit elements to and from wider lanes. GCC compiles
  // these generic versions to scalar code, so an instruction set should redefine them.
  template <class I>
  static Vec<I> load_bytes(const uint8_t* source) {
    using Bytes = typename VectorOf<uint8_t, kBytes / sizeof(I)>::Type;
    return __builtin_convertvector(read<Bytes>(source), Vec<I>);
  }

  static Words load_high_halves(const void* source) {
    return __builtin_convertvector(read<HalfWords>(source), Words) << 16;
  }

  static HalfWords high_halves(Words x) { return __builtin_convertvector(x >> 16, HalfWords); }

  static void store_high_halves(void* target, Words first, Words second) {
    const HalfWords half_words[] = {Set::high_halves(first), Set::high_halves(second)};
    std::memcpy(target, &half_words, sizeof half_words);
  }

  // Neither conversion of f16 passes through an f32 subnormal, which XLA's threads would flush to
  // zero. Both rely on the ulp of 0.5f being the ulp of an f16 subnormal.
  static Floats load_f16(const void* source) {
    using Ints = Vec<int32_t>;
    const Words bits = Set::load_high_halves(source);
    const auto magnitude = bit_cast<Ints>((bits >> 16) & 0x7fff);
    const auto normal = (magnitude << 13) + ((127 - 15) << 23);
    const auto subnormal = bit_cast<Ints>(bit_cast<Floats>(magnitude | 0x3f000000) - 0.5f);
    const auto result =
        select(magnitude < 0x400, subnormal, normal) | ((magnitude >= 0x7c00) & 0x7f800000);
    return bit_cast<Floats>(bit_cast<Words>(result) | (bits & 0x80000000));
  }

  static HalfWords round_to_f16(Floats x) {
    const Words bits = bit_cast<Words>(x) & 0x7fffffff;
    const auto magnitude = bit_cast<Floats>(bits);
    const Words normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
    Words result =
        select(magnitude < 0x1p-14f, bit_cast<Words>(magnitude + 0.5f) - 0x3f000000, normal);
    result = select(magnitude >= 0x1p16f, Words{} + 0x7c00, result);
    result = select(x != x, Words{} + 0x7e00, result);
    return Set::high_halves((result << 16) | (bit_cast<Words>(x) & 0x80000000));
  }
};

}  // namespace jmo::cpu::JMO_ISA
