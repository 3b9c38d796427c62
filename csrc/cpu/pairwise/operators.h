// The operators of the pairwise reductions on the CPU. Each lane has a state of its own, which lies
// in a few strips. The interpreter does the common work on it, and an operator does the rest:
//
//   start(state)                  makes the state of no columns
//   notify(state, values, place)  takes in values that the interpreter's watch has let through
//   settle(state, live)           moves the recent sums of the live lanes into their totals
//   found(state, lane)            gives a lane's Finding
//   merge(findings, later, k)     merges the k findings of other columns into these
//   value(finding)                gives the bits to write for a finding
#pragma once

#include "csrc/cpu/formula/interpreter.h"
#include "csrc/cpu/pairwise/tasks.h"
#include "csrc/cpu/simd/exponentials.h"

namespace jmo::cpu::JMO_ISA::pairwise {

template <class L>
using Strip = Vec<L>[kStripVectors];

template <class L>
inline constexpr size_t kStripLanes = kStripVectors * kLanes<L>;

template <class L>
using Word = std::make_unsigned_t<IntLike<L>>;

template <class L>
uint64_t to_word(L value) {
  return bit_cast<Word<L>>(value);
}

template <class L>
L from_word(uint64_t word) {
  return bit_cast<L>(static_cast<Word<L>>(word));
}

template <class L>
L lane_of(const void* strip, size_t lane) {
  return read<L>(static_cast<const char*>(strip) + lane * sizeof(L));
}

// Says which pairs the lanes of a strip hold.
struct Place {
  size_t live;          // The lanes after this many repeat the last live one.
  size_t column;        // This is the position of the first lane's column.
  bool rows_in_lanes;   // If not, the lanes hold consecutive columns of one row.
  Finding* findings;    // These belong to the first lane's row.
  size_t row_findings;  // Those of the next row come this much later.
  size_t k;

  template <class L>
  Ints<L> is_live(size_t vector) const {
    return iota<L>() + IntLike<L>(vector * kLanes<L>) < IntLike<L>(live);
  }

  template <class L>
  Bits<L> columns(size_t vector) const {
    if (rows_in_lanes) return splat(Word<L>(column));
    return bit_cast<Bits<L>>(iota<L>()) + Word<L>(column + vector * kLanes<L>);
  }
};

// The interpreter adds terms to `recent`, which is settled before it can gather much error.
template <class T>
struct Sums {
  Strip<T> recent, rounded, error;

  void settle(const Place& place) {
    for (size_t i = 0; i < kStripVectors; ++i) {
      const Total<T> sum =
          Total<T>{rounded[i], error[i]}.plus(zero_where(~place.is_live<T>(i), recent[i]));
      recent[i] = Vec<T>{}, rounded[i] = sum.rounded, error[i] = sum.error;
    }
  }

  T total(size_t lane) const {
    const T lost = lane_of<T>(error, lane);
    return lane_of<T>(rounded, lane) + (lost * 0 == 0 ? lost : 0);
  }
};

template <class T>
struct FloatSum {
  using Lane = T;
  using State = Sums<T>;

  static void start(State& state) { state = {}; }
  static void notify(State&, const Vec<T>*, const Place&) {}
  static void settle(State& state, const Place& place) { state.settle(place); }

  // A finding holds a double, so that merging lanes and parts adds no error to an f32.
  static Finding found(const State& state, size_t lane) {
    return {to_word<double>(state.total(lane)), 0};
  }

  static void merge(Finding* sum, const Finding* later, size_t) {
    sum->value = to_word(from_word<double>(sum->value) + from_word<double>(later->value));
  }

  static T value(Finding sum) { return static_cast<T>(from_word<double>(sum.value)); }
};

template <class I>
struct IntSum {
  using Lane = I;
  struct State {
    Strip<Word<I>> recent, total;
  };

  static void start(State& state) { state = {}; }
  static void notify(State&, const Vec<I>*, const Place&) {}

  static void settle(State& state, const Place& place) {
    for (size_t i = 0; i < kStripVectors; ++i) {
      state.total[i] += zero_where(~place.is_live<I>(i), state.recent[i]);
      state.recent[i] = Bits<I>{};
    }
  }

  static Finding found(const State& state, size_t lane) {
    return {lane_of<Word<I>>(state.total, lane), 0};
  }

  static void merge(Finding* sum, const Finding* later, size_t) { sum->value += later->value; }
  static I value(Finding sum) { return from_word<I>(sum.value); }
};

template <class T>
struct Statistics {
  using Lane = T;
  struct State {
    Strip<T> max;
    Sums<T> sums;
  };

  static void start(State& state) {
    state.sums = {};
    for (Vec<T>& max : state.max) max = splat(kNoMaximum<T>);
  }

  static void notify(State& state, const Vec<T>* values, const Place&) {
    for (size_t i = 0; i < kStripVectors; ++i) {
      if (!any(~(values[i] <= state.max[i]))) continue;
      const Vec<T> max = maximum(state.max[i], values[i]);
      const Vec<T> factor = exp(state.max[i] - max);
      state.max[i] = max;
      state.sums.recent[i] *= factor, state.sums.rounded[i] *= factor,
          state.sums.error[i] *= factor;
    }
  }

  static void settle(State& state, const Place& place) { state.sums.settle(place); }

  static Finding found(const State& state, size_t lane) {
    return {to_word(lane_of<T>(state.max, lane)), to_word<double>(state.sums.total(lane))};
  }

  static void merge(Finding* seen, const Finding* later, size_t) {
    const T a = from_word<T>(seen->value), b = from_word<T>(later->value);
    const T max = a > b || a != a ? a : b;
    const auto rescaled = [max](T own, uint64_t sum) {
      return from_word<double>(sum) * (own == max ? 1 : __builtin_exp(double(own) - max));
    };
    *seen = {to_word(max), to_word(rescaled(a, seen->extra) + rescaled(b, later->extra))};
  }

  static T value(Finding seen) { return sum(seen) == 0 ? kLowest<T> : from_word<T>(seen.value); }
  static T sum(Finding seen) { return static_cast<T>(from_word<double>(seen.extra)); }
};

// Lets every value through the interpreter's watch.
template <class L>
inline constexpr L kOpen = std::is_integral_v<L> ? kLowest<L> : Limits<L>::quiet_NaN();

// Any real position comes before this one.
inline constexpr uint64_t kNowhere = INT32_MAX;

// The first NaN wins, and otherwise the first of the largest values.
template <class L>
struct Max {
  using Lane = L;
  struct State {
    Strip<L> best;
    Strip<Word<L>> positions;
  };

  static void start(State& state) {
    for (Vec<L>& best : state.best) best = splat(kOpen<L>);
    for (Bits<L>& position : state.positions) position = splat(Word<L>(kNowhere));
  }

  static void notify(State& state, const Vec<L>* values, const Place& place) {
    for (size_t i = 0; i < kStripVectors; ++i) {
      const Vec<L> best = state.best[i];
      const auto wins = (~(values[i] <= best) & (best == best)) | (state.positions[i] == kNowhere);
      state.best[i] = select(wins, values[i], best);
      state.positions[i] = select(wins, place.columns<L>(i), state.positions[i]);
    }
  }

  static void settle(State&, const Place&) {}

  static Finding found(const State& state, size_t lane) {
    return {to_word(lane_of<L>(state.best, lane)), lane_of<Word<L>>(state.positions, lane)};
  }

  static void merge(Finding* best, const Finding* other, size_t) {
    const bool is_later = other->extra > best->extra;
    const Finding first = is_later ? *best : *other, second = is_later ? *other : *best;
    const L a = value(first), b = value(second);
    *best = !(b <= a) && a == a ? second : first;
  }

  static L value(Finding best) { return from_word<L>(best.value); }
};

// Each row keeps its findings in order, and a lane's state only mirrors the last of them.
template <class L>
struct TopK {
  using Lane = L;
  using Key = IntLike<L>;
  struct State {
    Strip<L> limit;
    Strip<Key> last_key;
    Strip<Word<L>> last_position;
  };

  static constexpr Finding kEmpty = {Word<L>(kLowest<Key>), kNowhere};

  // Maps a float's bits to a signed key that has IEEE's total order, or a key back to the bits.
  template <class K>
  static K flipped(K bits) {
    return std::is_integral_v<L> ? bits : bits ^ ((bits >> (8 * sizeof(L) - 1)) & kHighest<Key>);
  }

  static bool beats(Finding a, Finding b) {
    const Key x = from_word<Key>(a.value), y = from_word<Key>(b.value);
    return x > y || (x == y && a.extra < b.extra);
  }

  static void insert(Finding* findings, size_t k, Finding entry) {
    size_t at = k - 1;
    if (!beats(entry, findings[at])) return;
    for (; at > 0 && beats(entry, findings[at - 1]); --at) findings[at] = findings[at - 1];
    findings[at] = entry;
  }

  // Gives a limit that lets through all that could beat the last finding, and so its ties too.
  static L limit_for(Finding last) {
    const L least = value(last);
    if constexpr (!std::is_integral_v<L>) {
      if (least != least) return kOpen<L>;
      if (least <= Limits<L>::min() && least >= -Limits<L>::min()) return -2 * Limits<L>::min();
      return bit_cast<L>(flipped(Key(from_word<Key>(last.value) - 1)));
    }
    return least;
  }

  static void mirror(State& state, Finding last) {
    for (Vec<L>& limit : state.limit) limit = splat(limit_for(last));
    for (Ints<L>& key : state.last_key) key = splat(from_word<Key>(last.value));
    for (Bits<L>& position : state.last_position) position = splat(Word<L>(last.extra));
  }

  static void start(State& state) { mirror(state, kEmpty); }

  static void notify(State& state, const Vec<L>* values, const Place& place) {
    for (size_t i = 0; i < kStripVectors; ++i) {
      const Ints<L> keys = flipped(bit_cast<Ints<L>>(values[i])), last = state.last_key[i];
      if (!any(keys >= last)) continue;
      const Bits<L> columns = place.columns<L>(i);
      const auto wins = (keys > last) | ((keys == last) & (columns < state.last_position[i]));
      for (uint64_t lanes = Isa::lane_bits(wins); lanes; lanes &= lanes - 1) {
        const size_t lane = __builtin_ctzll(lanes), within = i * kLanes<L> + lane;
        const Finding entry = {to_word(keys[lane]), columns[lane]};
        if (!place.rows_in_lanes) {
          if (within < place.live) insert(place.findings, place.k, entry);
          continue;
        }
        // A lane that is not live repeats the last row, whose findings already have this entry.
        Finding* row = place.findings + smaller(within, place.live - 1) * place.row_findings;
        if (within < place.live) insert(row, place.k, entry);
        state.limit[i][lane] = limit_for(row[place.k - 1]);
        state.last_key[i][lane] = from_word<Key>(row[place.k - 1].value);
        state.last_position[i][lane] = row[place.k - 1].extra;
      }
    }
    if (!place.rows_in_lanes) mirror(state, place.findings[place.k - 1]);
  }

  static void settle(State&, const Place&) {}

  static void merge(Finding* findings, const Finding* later, size_t k) {
    for (size_t i = 0; i < k; ++i) insert(findings, k, later[i]);
  }

  static L value(Finding entry) { return bit_cast<L>(flipped(from_word<Key>(entry.value))); }
};

}  // namespace jmo::cpu::JMO_ISA::pairwise
