// JAX's random bits and uniform draws, computed from a key and the index of an element.
#pragma once

#include "kernels/lib/settings.h"

namespace jmo {

// A key or a block of Threefry-2x32, which is JAX's default generator (Salmon et al., "Parallel
// random numbers: as easy as 1, 2, 3").
struct Key {
  uint first;
  uint second;
};

inline Key key_in(Settings s, int field) { return {s.low(field), s.high(field)}; }

template <int Rotation>
inline Key mixed(Key x) {
  const uint sum = add_words(x.second, x.first);
  return {sum, (x.second << Rotation | x.second >> (32 - Rotation)) ^ sum};
}

inline Key threefry(Key key, ulong index) {
  const uint schedule[3] = {key.first, key.second, key.first ^ key.second ^ 0x1bd11bdau};
  Key x = {uint(index >> 32) + key.first, uint(index) + key.second};
#pragma unroll
  for (uint n = 1; n <= 5; ++n) {
    x = n % 2 ? mixed<6>(mixed<26>(mixed<15>(mixed<13>(x))))
              : mixed<24>(mixed<16>(mixed<29>(mixed<17>(x))));
    x = {add_words(x.first, schedule[n % 3]), add_words(x.second, schedule[(n + 1) % 3] + n)};
  }
  return x;
}

template <typename Word>
inline Word random_bits(Key key, ulong index) {
  const Key x = threefry(key, index);
  return Word(sizeof(Word) == 8 ? ulong(x.first) << 32 | x.second : ulong(x.first ^ x.second));
}

// Returns a uniform draw from [0, 1), with as many random bits as the fraction of the dtype E has.
// JAX takes those bits from a single byte if they fit in one.
template <typename E>
inline float random_unit(Key key, ulong index) {
  constexpr int used = E::fraction_bits < 8 ? 8 : 8 * int(sizeof(typename E::Bits));
  const uint fraction = random_bits<uint>(key, index) >> (used - E::fraction_bits);
  return as_type<float>((fraction << (23 - E::fraction_bits) & 0x007fffff) | 0x3f800000) - 1.0f;
}

}  // namespace jmo
