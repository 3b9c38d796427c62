// Computes max and min of f16 and bf16, mostly in 16-bit lanes.
//
// Read as integers, the floats of one sign are in order of magnitude, with NaN last. Take the least
// and the greatest element as unsigned integers, and the greatest as a signed integer. This
// shortlist of three includes the maximum, the minimum, and a NaN if there is one, so only those
// three need to be widened to f32.
#pragma once

#include "csrc/cpu/simd/sweeps.h"

namespace jmo::cpu::JMO_ISA {

struct Shortlist {
  static constexpr size_t kWidth = kLanes<uint16_t>;
  static constexpr size_t kCandidates = 3;

  Vec<uint16_t> least;
  Vec<uint16_t> greatest;
  Vec<int16_t> greatest_signed;

  static Shortlist of(const uint16_t* source) {
    const auto bits = read<Vec<uint16_t>>(source);
    return {bits, bits, bit_cast<Vec<int16_t>>(bits)};
  }

  // Returns the shortlist of kCount vectors that are `stride` elements apart.
  template <size_t kCount>
  static Shortlist of(const uint16_t* source, size_t stride) {
    if constexpr (kCount == 1) {
      return of(source);
    } else {
      constexpr size_t kHalf = kCount / 2;
      return of<kHalf>(source, stride).with(of<kHalf>(source + kHalf * stride, stride));
    }
  }

  Shortlist with(const Shortlist& other) const {
    return {smaller(least, other.least), larger(greatest, other.greatest),
            larger(greatest_signed, other.greatest_signed)};
  }

  // Folds into a state the candidates from the first half of the lanes if `half` is 0, and from the
  // second half if it is 1.
  template <class Op, class S>
  StateOf<Op> fold(StateOf<Op> state, size_t half) const {
    for (size_t i = 0; i < kCandidates; ++i) {
      const S* candidates = reinterpret_cast<const S*>(this) + i * kWidth;
      state = Op::merge(state, load<float>(candidates + half * kLanes<float>));
    }
    return state;
  }
};

// Taking an element twice changes no extremum, so the last vector of a row overlaps the one before
// it.
template <class Op, class S>
void shortlist_rows(const Tile& tile, StateOf<Op>* states) {
  constexpr size_t kWidth = Shortlist::kWidth, kVectors = 4;
  for (size_t line = 0; line < tile.lines; ++line) {
    const uint16_t* row = static_cast<const uint16_t*>(tile.input) + line * tile.stride;
    Shortlist list = Shortlist::of(row + tile.steps - kWidth);
    size_t step = 0;
    for (; step + kVectors * kWidth <= tile.steps; step += kVectors * kWidth) {
      list = list.with(Shortlist::of<kVectors>(row + step, kWidth));
    }
    for (; step + kWidth < tile.steps; step += kWidth) list = list.with(Shortlist::of(row + step));
    states[line] = list.fold<Op, S>(list.fold<Op, S>(states[line], 0), 1);
  }
}

// Reduces as many leading columns as fill whole vectors, and returns how many columns that was.
template <class Op, class S>
size_t shortlist_columns(const Tile& tile, StateOf<Op>* states) {
  constexpr size_t kWidth = Shortlist::kWidth, kMostVectors = 4096 / kVectorBytes;
  const size_t vectors = tile.lines / kWidth;
  Shortlist lists[kMostVectors];
  for (size_t first = 0; first < vectors; first += kMostVectors) {
    const size_t count = smaller(kMostVectors, vectors - first);
    const uint16_t* top = static_cast<const uint16_t*>(tile.input) + first * kWidth;
    for (size_t i = 0; i < count; ++i) lists[i] = Shortlist::of(top + i * kWidth);
    for (size_t step = 0; step < tile.steps; step += kBatch) {
      const uint16_t* batch = top + smaller(step, tile.steps - kBatch) * tile.stride;
      for (size_t i = 0; i < count; ++i) {
        for (size_t line = 0; line < kBatch * kVectorBytes; line += kCacheLine) {
          prefetch(batch, kBatch * (tile.stride * sizeof(S) + i * kVectorBytes) + line);
        }
        lists[i] = lists[i].with(Shortlist::of<kBatch>(batch + i * kWidth, tile.stride));
      }
    }
    for (size_t i = 0; i < 2 * count; ++i) {
      StateOf<Op>& state = states[2 * first + i];
      state = lists[i / 2].fold<Op, S>(state, i % 2);
    }
  }
  return vectors * kWidth;
}

template <class Op, class F>
[[gnu::flatten]] void accumulate_extrema(const Tile& shared, void* all) {
  using S = typename F::Element;
  Tile tile = shared;
  auto* states = static_cast<StateOf<Op>*>(all);
  if constexpr (F::kRows) {
    if (tile.steps >= 6 * Shortlist::kWidth) return shortlist_rows<Op, S>(tile, states);
  } else if (tile.steps >= 2 * kBatch) {
    const size_t done = shortlist_columns<Op, S>(tile, states);
    tile.input = static_cast<const S*>(tile.input) + done;
    tile.lines -= done;
    tile.readable -= done;
    states += done / kLanes<float>;
  }
  if (tile.lines > 0) accumulate<Op, F>(tile, states);
}

}  // namespace jmo::cpu::JMO_ISA
