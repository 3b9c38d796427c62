// Radix selection, which top-k and sampling use to find a threshold without sorting.
//
// Each entry has an integer rank, which follows its value, and a weight. A search looks for the
// highest rank such that the entries from there to the top of the range weigh at least a target.
// Each round sums the weights in a histogram of the range, and then narrows the range to the bin
// that crosses the target. A histogram can be summed in parts, so several threadgroups can share a
// round.
#pragma once

#include "kernels/lib/histogram.h"

namespace jmo {

inline uint bit_width(uint n) { return 32 - metal::clz(n); }
inline uint bit_width(ulong n) {
  return n >> 32 ? 32 + bit_width(uint(n >> 32)) : bit_width(uint(n));
}

// The range and the target of a search. The arithmetic on ranks wraps, so the range may also hold
// signed ranks that were cast to unsigned.
template <typename C, typename Rank, typename Weight>
struct Search {
  Rank high;
  Rank span;  // The range reaches this far below `high`.
  Weight target;

  inline Rank low() const { return high - span; }
  inline bool holds(Rank rank) const { return high - rank <= span; }
  inline uint shift() const { return bit_width(span / C::bins); }

  // Returns the bin of a rank. The highest ranks go to the first bin.
  inline uint bin(Rank rank) const { return uint((high - rank) >> shift()); }

  inline Search narrowed(Crossing<Weight> crossing) const {
    const Rank above = Rank(crossing.bin) << shift();
    return {high - above, smaller(span - above, (Rank(1) << shift()) - 1), crossing.remaining};
  }
};

}  // namespace jmo
