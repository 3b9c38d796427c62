// Searches and sorts the keys of top-k. A key is a signed integer that is as wide as its element,
// and has the same order.
#pragma once

#include "csrc/cpu/simd/vector.h"

namespace jmo::cpu::JMO_ISA {

// This many keys are tested together, with a bit of one word for each.
inline constexpr size_t kGroup = 64;

// Turns an element's bits into a key, and a key back into the bits. Floats follow IEEE's total
// order.
template <class Key>
struct Order {
  Key negative_flip;
  Key flip;

  template <class V>
  V operator()(V bits) const {
    return bits ^ (bits >> (8 * sizeof(Key) - 1) & negative_flip) ^ flip;
  }

  // Gives a cheaper way to tell which elements reach one key. For any element, `bits ^
  // flip_near(key)` compares with that key as the element's own key would.
  Key flip_near(Key key) const { return (key < 0 ? negative_flip : 0) ^ flip; }
};

// Returns a bit for each of up to kGroup keys that passes the test. The keys are read in whole
// vectors.
template <class Key, class Test>
uint64_t passing(const Key* keys, size_t count, Test test) {
  uint64_t bits = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < count; i += kLanes<Key>) {
    bits |= Isa::lane_bits(test(read<Vec<Key>>(keys + i))) << i;
  }
  return bits & ~uint64_t{0} >> (kGroup - count);
}

template <class Key, class Test>
size_t count_passing(const Key* keys, size_t count, Test test) {
  size_t total = 0;
  for (; count > kGroup; keys += kGroup, count -= kGroup) {
    total += __builtin_popcountll(passing(keys, kGroup, test));
  }
  return total + __builtin_popcountll(passing(keys, count, test));
}

// Returns a threshold that at least k of the keys reach, and at most k exceed. This overwrites one
// vector after the last key.
template <class Key>
Key threshold(Key* keys, size_t count, size_t k) {
  using V = Vec<Key>;
  using Wide = IntLike<Key>;  // Arithmetic in only part of a register is slower.
  using Unsigned = std::make_unsigned_t<Wide>;
  V least = splat(keys[0]), most = least;
  std::memcpy(keys + count, &least, sizeof least);
  for (size_t i = 0; i < count; i += kLanes<Key>) {
    least = smaller(least, read<V>(keys + i));
    most = larger(most, read<V>(keys + i));
  }
  Wide low = Key(~across_lanes(~least, kLarger)[0]), high = across_lanes(most, kLarger)[0];
  while (low < high) {
    const Wide middle = high - Wide((Unsigned(high) - Unsigned(low)) / 2);
    const size_t reaching = count_passing(keys, count, [middle](V x) { return x >= Key(middle); });
    if (reaching == k) return middle;
    // The bounds are updated with masks, because no branch predictor could guess this comparison.
    const Wide enough = -Wide(reaching > k);
    low ^= (low ^ middle) & enough;
    high ^= (high ^ (middle - 1)) & ~enough;
  }
  return low;
}

// Points to some of a row's entries.
template <class Key>
struct Entries {
  Key* keys;
  int32_t* positions;

  Entries operator+(size_t count) const { return {keys + count, positions + count}; }

  void set(size_t i, Key key, int32_t position) const {
    keys[i] = key;
    positions[i] = position;
  }
};

// Both of the sorts below put the highest key first, and keep equal keys in order. Each returns
// whichever of `from` and `spare` holds the result.

// Sorts up to kGroup entries, by counting for each how many come before it.
template <class Key>
Entries<Key> sort_by_counting(Entries<Key> from, Entries<Key> spare, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const Key key = from.keys[i];
    const uint64_t higher = passing(from.keys, count, [key](Vec<Key> x) { return x > key; });
    const uint64_t equal = passing(from.keys, count, [key](Vec<Key> x) { return x == key; });
    const uint64_t earlier = (uint64_t{1} << i) - 1;
    spare.set(__builtin_popcountll(higher | (equal & earlier)), key, from.positions[i]);
  }
  return spare;
}

template <class Key>
Entries<Key> sort_by_bytes(Entries<Key> from, Entries<Key> spare, size_t count) {
  for (size_t shift = 0; shift < 8 * sizeof(Key); shift += 8) {
    const auto digit = [shift](Key key) { return uint8_t((key ^ Limits<Key>::max()) >> shift); };
    uint32_t places[256] = {};
    for (size_t i = 0; i < count; ++i) ++places[digit(from.keys[i])];
    if (places[digit(from.keys[0])] == count) continue;
    uint32_t before = 0;
    for (uint32_t& place : places) {
      before += place;
      place = before - place;
    }
    for (size_t i = 0; i < count; ++i) {
      spare.set(places[digit(from.keys[i])]++, from.keys[i], from.positions[i]);
    }
    const Entries<Key> sorted = spare;
    spare = from;
    from = sorted;
  }
  return from;
}

}  // namespace jmo::cpu::JMO_ISA
