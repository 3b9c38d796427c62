// Vector loads and stores that convert between an element's type in memory and the type of the
// arithmetic.
#pragma once

#include "csrc/core/dtype.h"
#include "csrc/cpu/simd/vector.h"

namespace jmo::cpu::JMO_ISA {

enum class F16 : uint16_t {};
enum class BF16 : uint16_t {};

template <class S>
inline constexpr bool kIsHalf = std::is_same_v<S, F16> || std::is_same_v<S, BF16>;

template <class S>
constexpr DType dtype_of() {
  if (std::is_same_v<S, F16>) return DType::kF16;
  if (std::is_same_v<S, BF16>) return DType::kBF16;
  if (std::is_floating_point_v<S>) return sizeof(S) == 4 ? DType::kF32 : DType::kF64;
  constexpr bool kSigned = std::is_signed_v<S>;
  if (sizeof(S) == 1) return kSigned ? DType::kS8 : DType::kU8;
  if (sizeof(S) == 2) return kSigned ? DType::kS16 : DType::kU16;
  if (sizeof(S) == 4) return kSigned ? DType::kS32 : DType::kU32;
  return kSigned ? DType::kS64 : DType::kU64;
}

inline Isa::HalfWords round_to_bf16(Vec<float> x) {
  const auto bits = bit_cast<Bits<float>>(x);
  // Every NaN here is quiet, so its high 16 bits are a NaN too. A NaN is not rounded, because that
  // could carry out of those bits.
  return Isa::high_halves(bits + zero_where(x != x, 0x7fff + ((bits >> 16) & 1)));
}

template <class T, class S>
Vec<T> load(const S* source) {
  if constexpr (std::is_same_v<S, F16>) {
    return Isa::load_f16(source);
  } else if constexpr (std::is_same_v<S, BF16>) {
    return bit_cast<Vec<T>>(Isa::load_high_halves(source));
  } else if constexpr (std::is_same_v<S, uint8_t>) {
    return bit_cast<Vec<T>>(Isa::load_bytes<IntLike<T>>(source));
  } else {
    return read<Vec<S>>(source);
  }
}

template <class S, class V>
void store(S* target, V x) {
  if constexpr (kIsHalf<S>) {
    const auto half_words = std::is_same_v<S, F16> ? Isa::round_to_f16(x) : round_to_bf16(x);
    std::memcpy(target, &half_words, sizeof half_words);
  } else {
    static_assert(sizeof(S) == sizeof(LaneOf<V>));
    std::memcpy(target, &x, sizeof x);
  }
}

// Stores two vectors that hold no NaN, in half the instructions that store() would take. Ties round
// away from zero.
inline void store_finite_pair(BF16* target, Vec<float> first, Vec<float> second) {
  Isa::store_high_halves(target, bit_cast<Bits<float>>(first) + 0x8000,
                         bit_cast<Bits<float>>(second) + 0x8000);
}

// Copies fewer than 2 * kPiece elements, with no loop and no call.
template <size_t kPiece, class S>
void copy_few(const S* source, S* target, size_t count) {
  if constexpr (kPiece > 0) {
    if (count & kPiece) std::memcpy(target, source, kPiece * sizeof(S));
    copy_few<kPiece / 2>(source + (count & kPiece), target + (count & kPiece), count);
  }
}

template <class T, class S>
[[gnu::noinline, gnu::cold]] Vec<T> load_padded(const S* source, size_t count) {
  S padded[kLanes<T>] = {};
  std::memcpy(padded, source, count * sizeof(S));
  return load<T>(padded);
}

// Loads a vector, but touches at most `count` elements.
template <class T, class S>
Vec<T> load_up_to(const S* source, size_t count) {
  return count >= kLanes<T> ? load<T>(source) : load_padded<T>(source, count);
}

template <class S, class V>
void store_up_to(S* target, V x, size_t count) {
  constexpr size_t kCount = kLanes<LaneOf<V>>;
  if (count >= kCount) return store(target, x);
  S all[kCount];
  store(all, x);
  copy_few<kCount / 2>(all, target, count);
}

}  // namespace jmo::cpu::JMO_ISA
