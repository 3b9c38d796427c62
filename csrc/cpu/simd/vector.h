// Vectors of the instruction set's own width, and the operations that work on any of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "csrc/cpu/simd/shuffle.h"
#include JMO_ISA_HEADER

namespace jmo::cpu::JMO_ISA {

inline constexpr size_t kVectorBytes = Isa::kVectorBytes;

template <class T>
inline constexpr size_t kLanes = kVectorBytes / sizeof(T);

template <class T, size_t N = kLanes<T>>
using Vec = typename VectorOf<T, N>::Type;

template <class V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;

template <class T>
using IntLike = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

// This is also the type of a comparison's result, which has all bits set in the lanes where it
// holds.
template <class T>
using Ints = Vec<IntLike<T>>;

template <class T>
using Bits = Vec<std::make_unsigned_t<IntLike<T>>>;

template <class T>
using Limits = std::numeric_limits<T>;

template <class T>
inline constexpr T kLowest = Limits<T>::has_infinity ? -Limits<T>::infinity() : Limits<T>::min();

template <class T>
inline constexpr T kHighest = Limits<T>::has_infinity ? Limits<T>::infinity() : Limits<T>::max();

template <class T>
Vec<T> splat(T value) {
  // Unlike adding zero, subtracting it keeps the sign of a zero, so the compiler drops it.
  return value - Vec<T>{};
}

// Returns {0, 1, 2, ...}.
template <class T>
Ints<T> iota() {
  Ints<T> result{};
  for (size_t lane = 0; lane < kLanes<T>; ++lane) result[lane] = lane;
  return result;
}

// Zeros the lanes where the condition holds, which is cheaper than a select.
template <class M, class V>
V zero_where(M condition, V x) {
  using I = Ints<LaneOf<V>>;
  I mask = ~bit_cast<I>(condition);
  return bit_cast<V>(bit_cast<I>(x) & mask);
}

template <class M>
bool any(M condition) {
  return Isa::any(condition);
}

// These functions return the larger and the smaller of each pair of lanes. If either lane is NaN,
// the result is b or NaN.
template <class V>
V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
V smaller(V a, V b) {
  return a < b ? a : b;
}

inline Vec<float> larger(Vec<float> a, Vec<float> b) { return Isa::larger(a, b); }
inline Vec<float> smaller(Vec<float> a, Vec<float> b) { return Isa::smaller(a, b); }

// Makes the result of larger(a, b) or smaller(a, b) NaN wherever either operand is NaN.
template <class V>
V with_nans(V result, V a) {
  if constexpr (Isa::kKeepsNans && std::is_same_v<V, Vec<float>>) return result;
  // If b is NaN, the failed comparison has already chosen it. If a is, setting all bits makes a
  // NaN.
  using I = Ints<LaneOf<V>>;
  return bit_cast<V>(bit_cast<I>(result) | bit_cast<I>(a != a));
}

// These two functions return the larger and the smaller of each pair of lanes, or NaN if either is
// NaN.
template <class V>
V maximum(V a, V b) {
  return with_nans(larger(a, b), a);
}

template <class V>
V minimum(V a, V b) {
  return with_nans(smaller(a, b), a);
}

template <class V>
auto is_finite(V x) {
  return x * 0 == 0;
}

// Cuts a and b into blocks of kBlock lanes. Each block of the result takes every other run of kRun
// lanes, starting with run kFirst, from that block of a and then from that block of b.
template <size_t kBlock, size_t kRun, size_t kFirst, class V, size_t... kLane>
V alternate(V a, V b, std::index_sequence<kLane...>) {
  constexpr auto source = [](size_t lane) {
    const size_t pick = (lane % kBlock / kRun * 2 + kFirst) * kRun + lane % kRun;
    return pick / kBlock * sizeof...(kLane) + lane / kBlock * kBlock + pick % kBlock;
  };
  return shuffle<source(kLane)...>(a, b);
}

template <size_t kDistance, class V, size_t... kLane>
V swap_lanes(V x, std::index_sequence<kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(x, x);
}

// Combines all the lanes, and leaves the result in every lane.
template <size_t kDistance = 1, class V, class Combine>
V across_lanes(V x, Combine combine) {
  constexpr size_t kCount = kLanes<LaneOf<V>>;
  if constexpr (kDistance == kCount) {
    return x;
  } else {
    const V other = swap_lanes<kDistance>(x, std::make_index_sequence<kCount>());
    return across_lanes<2 * kDistance>(combine(x, other), combine);
  }
}

// Views a struct of vectors, such as an operator's state, as an array of vectors.
template <class T, class Struct>
struct Fields {
  static constexpr size_t kCount = sizeof(Struct) / kVectorBytes;
  Vec<T> at[kCount];
};

template <class T, class Struct>
const T* field(const Struct& source, size_t index) {
  return reinterpret_cast<const T*>(&source) + index * kLanes<T>;
}

// Applies alternate() to each vector in a struct.
template <class T, size_t kBlock, size_t kRun, size_t kFirst, class Struct>
Struct alternate_fields(const Struct& a, const Struct& b) {
  Fields<T, Struct> result;
#pragma GCC unroll 8
  for (size_t i = 0; i < result.kCount; ++i) {
    result.at[i] =
        alternate<kBlock, kRun, kFirst>(read<Vec<T>>(field<T>(a, i)), read<Vec<T>>(field<T>(b, i)),
                                        std::make_index_sequence<kLanes<T>>());
  }
  return bit_cast<Struct>(result);
}

// Copies one lane of each vector in a struct to all the lanes of that vector.
template <class T, class Struct>
Struct splat_fields(const Struct& source, size_t lane) {
  Fields<T, Struct> result;
#pragma GCC unroll 8
  for (size_t i = 0; i < result.kCount; ++i) {
    result.at[i] = splat(read<T>(field<T>(source, i) + lane));
  }
  return bit_cast<Struct>(result);
}

// These lambdas are the usual ways to combine two vectors, for passing as arguments.
inline constexpr auto kPlus = [](auto a, auto b) { return a + b; };
inline constexpr auto kLarger = [](auto a, auto b) { return larger(a, b); };
inline constexpr auto kMaximum = [](auto a, auto b) { return maximum(a, b); };

}  // namespace jmo::cpu::JMO_ISA
