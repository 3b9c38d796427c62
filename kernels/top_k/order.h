// The order in which top-k ranks entries. Floats follow IEEE's total order, and of two equal
// entries the earlier ranks higher.
#pragma once

#include "kernels/lib/search.h"

namespace jmo {

// Maps the values of a dtype to unsigned integers, called keys, that have the same order.
template <typename E>
struct Keys {
  using Bits = typename E::Bits;
  static constant constexpr uint sign = 1u << (8 * sizeof(Bits) - 1);
  static constant constexpr uint highest = sign | (sign - 1);

  static inline uint flip(bool negative) {
    return E::floating && negative ? highest : E::lowest() != typename E::Value(0) ? sign : 0;
  }

  static inline uint of(Bits bits) { return bits ^ flip((bits & sign) != 0); }
  static inline Bits value(uint key) { return Bits(key ^ flip((key & sign) == 0)); }
};

// Joins a key and a position into one integer, the rank, so that no two entries tie. The rank zero
// is below that of every entry.
template <typename Rank>
struct Ranking {
  uint length;  // Every position is less than this.
  uint shift;

  static inline Ranking over(uint length) { return {length, bit_width(length)}; }

  inline Rank of(uint key, uint position) const { return Rank(key) << shift | (length - position); }
  inline uint key(Rank rank) const { return uint(rank >> shift); }
  inline uint position(Rank rank) const { return length - uint(rank & ((Rank(1) << shift) - 1)); }
};

struct Selected {
  device uchar* values;
  device uchar* positions;

  template <typename E>
  inline void write(ulong offset, uint key, uint position) const {
    store_pack(values, offset, Pack<E, 1>{{Keys<E>::value(key)}});
    store_pack(positions, offset, Pack<U32, 1>{{position}});
  }
};

}  // namespace jmo
