// JAX's random bits on the CPU: Threefry-2x32 with 20 rounds (Salmon and others, 2011), and JAX's
// uniform draw from [0, 1).
#pragma once

#include "csrc/cpu/simd/elements.h"
#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA {

using Words = Vec<uint32_t>;

// Each round waits for the one before, so it takes this many vectors to keep a processor busy.
inline constexpr size_t kInterleaved = 4;

// The words hold indices before encrypt(), and the random bits for those indices after it.
template <size_t kVectors>
struct Threefry {
  Words high[kVectors];
  Words low[kVectors];

  // Clang would otherwise make this a call, and keep the state in memory.
  [[gnu::always_inline]] void encrypt(uint64_t key) {
    const auto a = static_cast<uint32_t>(key);
    const auto b = static_cast<uint32_t>(key >> 32);
    const uint32_t c = a ^ b ^ 0x1BD11BDA;
    inject(a, b);
    mix<13, 15, 26, 6>();
    inject(b, c + 1);
    mix<17, 29, 16, 24>();
    inject(c, a + 2);
    mix<13, 15, 26, 6>();
    inject(a, b + 3);
    mix<17, 29, 16, 24>();
    inject(b, c + 4);
    mix<13, 15, 26, 6>();
    inject(c, a + 5);
  }

 private:
  void inject(uint32_t to_high, uint32_t to_low) {
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) {
      high[i] += to_high;
      low[i] += to_low;
    }
  }

  template <int kBits, int... kLater>
  void mix() {
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) {
      high[i] += low[i];
      low[i] = rotate<kBits>(low[i]) ^ high[i];
    }
    if constexpr (sizeof...(kLater) > 0) mix<kLater...>();
  }

  template <int kBits>
  static Words rotate(Words x) {
    if constexpr (Isa::kShufflesBytes && kBits % 8 == 0) {
      return rotate_bytes<kBits / 8>(x, std::make_index_sequence<kVectorBytes>());
    }
    return Isa::rotate_left<kBits>(x);
  }

  template <size_t kBytes, size_t... kByte>
  static Words rotate_bytes(Words x, std::index_sequence<kByte...>) {
    const auto bytes = bit_cast<Vec<uint8_t>>(x);
    return bit_cast<Words>(shuffle<(kByte / 4 * 4 + (kByte + 4 - kBytes) % 4)...>(bytes, bytes));
  }
};

// A draw has as many random bits as the fraction of its element type.
template <class S>
inline constexpr int kDrawnBits = std::is_same_v<S, F16>    ? 10
                                  : std::is_same_v<S, BF16> ? 7
                                  : sizeof(S) == 4          ? 23
                                                            : 52;

// Turns random bits into a draw from [0, 1). JAX takes the bits from the top of a word as wide as
// S, or from the top of a byte for bf16.
template <class S, class T>
Vec<T> unit_draw(Bits<T> bits) {
  if constexpr (kIsHalf<S>) {
    constexpr int kWord = std::is_same_v<S, F16> ? 16 : 8;
    bits = (bits << (32 - kWord)) & ~(~0u >> kDrawnBits<S>);
  }
  const Bits<T> fraction = bits >> (8 * sizeof(T) - kFractionBits<T>);
  return bit_cast<Vec<T>>(fraction | bit_cast<Bits<T>>(splat(T(1)))) - 1;
}

}  // namespace jmo::cpu::JMO_ISA
