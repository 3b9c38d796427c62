// Reduces short rows where they lie, as many at a time as a vector has lanes.
//
// Giving each such row a state of its own would cost more than its elements do. Here each row is
// only combined into one vector, and a few shuffles then give each row one lane of a shared state.
#pragma once

#include "csrc/cpu/simd/sweeps.h"

namespace jmo::cpu::JMO_ISA {

// A batch that holds whole rows, from the row `first` on. Each must be at least a vector long. It
// has the methods of Batch, but `reduce` combines the terms in no particular order, and gives each
// row's result in that row's lane.
template <class F>
class ShortRows {
  using T = typename F::Lane;
  using S = typename F::Element;
  using V = Vec<T>;
  // This many rows go through the loop together, so that the latency of one hides behind the next.
  static constexpr size_t kTogether = 16 / sizeof(T);

 public:
  static constexpr bool kAllLive = false;

  // Where Batch identifies a vector by an integer, this class passes a Place.
  struct Place {
    size_t row;
    size_t offset;
    Ints<T> repeated;  // Another vector also holds these lanes.
  };

  ShortRows(const Tile& tile, size_t first) : tile_(tile), first_(first) {}

  V input(const Place& at) const { return fetch(tile_.input, at); }
  V tangent(const Place& at) const { return fetch(tile_.tangent, at); }
  V if_live(const Place& at, V value, T dead) const {
    return select(at.repeated, splat(dead), value);
  }
  V input_or(const Place& at, T dead) const { return if_live(at, input(at), dead); }
  V live_count() const { return splat(static_cast<T>(tile_.steps)); }

  template <class Struct>
  Struct of_line(const Place& at, const Struct& lines) const {
    return splat_fields<T>(lines, at.row);
  }

  template <class Combine, class Term>
  V reduce(Combine combine, Term term) const {
    // The last vector of a row overlaps the one before it, so no load leaves the row.
    const size_t last = tile_.steps - kLanes<T>;
    const Ints<T> overlap = iota<T>() < static_cast<IntLike<T>>(-tile_.steps % kLanes<T>);
    V packs[kLanes<T> / kTogether];
    for (size_t pack = 0; pack < kLanes<T> / kTogether; ++pack) {
      const auto term_at = [&](size_t i, size_t step, Ints<T> repeated) {
        const size_t row = pack * kTogether + i;
        // The tile's last row fills any spare lanes.
        const size_t start = smaller(first_ + row, tile_.lines - 1) * tile_.stride;
        return term(Place{row, start + step, repeated});
      };
      V rows[kTogether];
#pragma GCC unroll 4
      for (size_t i = 0; i < kTogether; ++i) rows[i] = term_at(i, last, overlap);
      for (size_t step = 0; step < last; step += kLanes<T>) {
#pragma GCC unroll 4
        for (size_t i = 0; i < kTogether; ++i)
          rows[i] = combine(rows[i], term_at(i, step, Ints<T>{}));
      }
      packs[pack] = packed<kTogether, 1>(rows, combine);
    }
    return packed<kLanes<T>, kTogether>(packs, combine);
  }

 private:
  V fetch(const void* data, const Place& at) const {
    const S* source = static_cast<const S*>(data) + at.offset;
    prefetch(source, kPrefetchBytes);
    return load<T>(source);
  }

  // Packs vectors that hold kEach rows each into one that holds kRows.
  template <size_t kRows, size_t kEach, class Combine>
  static V packed(const V* parts, Combine combine) {
    if constexpr (kRows == kEach) {
      return *parts;
    } else {
      constexpr size_t kHalf = kRows / 2;
      return pack_rows<T, kRows>(packed<kHalf, kEach>(parts, combine),
                                 packed<kHalf, kEach>(parts + kHalf / kEach, combine), combine);
    }
  }

  const Tile& tile_;
  size_t first_;
};

template <class Op, class F>
[[gnu::flatten]] void accumulate_short_rows(const Tile& shared, void* states) {
  const Tile tile = shared;
  auto* state = static_cast<StateOf<Op>*>(states);
  for (size_t first = 0; first < tile.lines; first += kLanes<typename F::Lane>, ++state) {
    *state = Op::fold(StateOf<Op>(*state), ShortRows<F>(tile, first));
  }
}

}  // namespace jmo::cpu::JMO_ISA
