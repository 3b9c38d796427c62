// Functions that combine values within one thread, and across the lanes of a SIMD group.
#pragma once

#include "kernels/lib/elements.h"

namespace jmo {

template <typename V>
inline V larger(V a, V b) {
  return a < b ? b : a;
}

template <typename V>
inline V smaller(V a, V b) {
  return b < a ? b : a;
}

// Clamps n to the range from 0 to `most`.
inline int up_to(int n, int most) { return smaller(larger(n, 0), most); }

// The next four structs are monoids over the values of the dtype E. Each has an identity and an
// associative combine().

template <typename E>
struct Plus {
  using V = typename E::Value;
  static inline V identity() { return V(0); }
  static inline V combine(V a, V b) { return a + b; }
};

template <typename E>
struct Times {
  using V = typename E::Value;
  static inline V identity() { return V(1); }
  static inline V combine(V a, V b) { return a * b; }
};

template <typename E>
struct Greatest {
  using V = typename E::Value;
  static inline V identity() { return E::lowest(); }
  static inline V combine(V a, V b) { return larger(a, b); }
  static inline bool exceeds(V a, V b) { return a > b; }
  static inline bool reaches(V a, V b) { return a >= b; }
};

template <typename E>
struct Least {
  using V = typename E::Value;
  static inline V identity() { return E::highest(); }
  static inline V combine(V a, V b) { return smaller(a, b); }
  static inline bool exceeds(V a, V b) { return a < b; }
  static inline bool reaches(V a, V b) { return a <= b; }
};

template <typename Monoid, int First, int Count>
struct Tree {
  template <typename V, int N>
  static inline V of(Array<V, N> values) {
    return Monoid::combine(Tree<Monoid, First, Count / 2>::of(values),
                           Tree<Monoid, First + Count / 2, Count - Count / 2>::of(values));
  }
};

template <typename Monoid, int First>
struct Tree<Monoid, First, 1> {
  template <typename V, int N>
  static inline V of(Array<V, N> values) {
    return values.at[First];
  }
};

// Combines the values in a balanced tree, which is more accurate than a chain and lets more
// instructions run in parallel.
template <typename Monoid, typename V, int N>
inline V pairwise(Array<V, N> values) {
  return Tree<Monoid, 0, N>::of(values);
}

// Returns the value held by the lane whose index differs from this lane's in the bit `distance`.
// Every lane of the SIMD group must call this function.
inline uint shuffle_xor(uint x, ushort distance) { return metal::simd_shuffle_xor(x, distance); }
inline int shuffle_xor(int x, ushort distance) { return int(shuffle_xor(uint(x), distance)); }

// MSL specifies simd_shuffle_xor for integers only, so a float is shuffled as its bits.
inline float shuffle_xor(float x, ushort distance) {
  return as_type<float>(shuffle_xor(as_type<uint>(x), distance));
}

inline ulong shuffle_xor(ulong x, ushort distance) {
  const ulong low = shuffle_xor(uint(x), distance);
  const ulong high = shuffle_xor(uint(x >> 32), distance);
  return high << 32 | low;
}

inline long shuffle_xor(long x, ushort distance) { return long(shuffle_xor(ulong(x), distance)); }

// Combines the values of the lanes whose indices differ only in the bits First, 2 * First and so
// on, below End. Each of those lanes gets the result.
template <int First, int End, typename Monoid, typename V>
inline V combine_lanes(V value) {
#pragma unroll
  for (int distance = First; distance < End; distance *= 2) {
    value = Monoid::combine(value, shuffle_xor(value, ushort(distance)));
  }
  return value;
}

// Merges an operator's states across lanes, as combine_lanes does for values. A state that is
// faster to merge field by field has an overload of its own.
template <int First, int End, typename Op, typename State>
inline State merge_lanes(Op op, State state) {
#pragma unroll
  for (int distance = First; distance < End; distance *= 2) {
    state = op.merge(state, shuffle_xor(state, ushort(distance)));
  }
  return state;
}

}  // namespace jmo
