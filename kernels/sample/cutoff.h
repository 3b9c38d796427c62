// Sampling's first step: finding each row's cutoff by radix selection.
#pragma once

#include "kernels/lib/exponentials.h"
#include "kernels/lib/fields.h"
#include "kernels/lib/settings.h"
#include "kernels/lines/stream.h"
#include "kernels/reduce/reduce.h"
#include "kernels/sample/histogram.h"

namespace jmo {

// Integers in the order of a dtype's values, with none between neighbours. NaN is above all.
template <typename E>
struct Ranks {
  static constant constexpr int unused_bits = 23 - E::fraction_bits;

  static int of(float x) {
    const int magnitude = int((as_type<uint>(x) & 0x7fffffff) >> unused_bits);
    return as_type<int>(x) < 0 && !metal::isnan(x) ? -magnitude : magnitude;
  }

  static float value(int rank) {
    return as_type<float>(rank < 0 ? uint(-rank) << unused_bits | 0x80000000
                                   : uint(rank) << unused_bits);
  }
};

struct alignas(8) RankRange {
  int low;
  int high;

  uint span() const { return uint(high) - uint(low); }
};

inline RankRange across(RankRange r, ushort d) { return {across(r.low, d), across(r.high, d)}; }

// The range of the entries above -inf.
template <typename C>
struct Extent {
  using Value = float;
  using State = RankRange;
  using Rank = Ranks<typename C::Input>;

  float lift(Element<C> e) const { return e.x; }
  float neutral() const { return -INFINITY; }
  State identity() const { return {Rank::of(INFINITY), Rank::of(-INFINITY)}; }

  template <typename R>
  State fold(State range, R run) const {
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      const int rank = Rank::of(run.values.at[i]);
      if (run.values.at[i] != -INFINITY) range = merge(range, {rank, rank});
    }
    return range;
  }

  State merge(State a, State b) const { return {smaller(a.low, b.low), larger(a.high, b.high)}; }
};

struct Scorer {
  float peak;
  float shrink;
  float coldness;

  // A huge temperature has no normal reciprocal, and brings gaps into play that overflow.
  static Scorer of(float peak, float temperature) {
    const float shrink = temperature > 1e30f ? 0.125f : 1.0f;
    return {peak, shrink, 1.0f / (temperature * shrink)};
  }

  float score(float x) const {
    return x == peak ? 0.0f : metal::fma(x, shrink, -peak * shrink) * coldness;
  }
};

// What an entry weighs in a selection, and how much of the total weight must be kept.

struct ByCount {
  uint count;

  ulong weight(float) const { return 1; }
  ulong target(ulong total) const { return count < total ? count : 0; }
};

struct ByMass {
  Scorer scorer;
  float share;
  float unit;  // the peak's weight

  ulong weight(float x) const {
    return ulong(metal::precise::exp2(scorer.score(x) * kLog2E) * unit);
  }

  // It goes by the mass left out, which a float holds more finely where the share is near 1.
  ulong target(ulong total) const {
    const ulong rest = ulong(float(total) * (1.0f - metal::fmax(share, 0.0f)));
    return total - smaller(rest, ulong(total - 1));
  }
};

// A group has one row. Whatever decides a branch or a loop in here is the same in all its threads.
template <typename Walk>
struct Cutoff {
  using C = typename Walk::Config;
  using Rank = Ranks<typename C::Input>;

  // The highest ranks go to the first bin.
  template <typename Weigher>
  static void count(Histogram<C> histogram, Weigher weigher, RankRange range, uint shift,
                    Tile<C> tile) {
    // After the first round few entries are in range, and floats tell so in the fewest steps.
    const float low = Rank::value(range.low);
    const float high = Rank::value(range.high);
#pragma unroll
    for (int e = 0; e < Walk::run_size; ++e) {
      const float x = tile.element(e).x;
      if (!(tile.has(e) && x >= low && x <= high)) continue;
      // Those comparisons may have taken a subnormal for zero.
      const uint depth = uint(range.high) - uint(Rank::of(x));
      if (depth <= range.span()) histogram.add(depth >> shift, weigher.weight(x));
    }
  }

  // The highest rank in the range such that the entries from there to its top reach the target, or
  // `otherwise` if the target is zero. Each round narrows the range to one bin of its histogram.
  template <typename Weigher>
  static int select(Weigher weigher, RankRange range, int otherwise, Memory m, constant Params& p,
                    Task task) {
    const Histogram<C> histogram = Histogram<C>::in(m.shared + C::scratch_bytes, task.tid);
    ulong target = 0;
    do {
      const uint shift = 32 - metal::clz(range.span() / C::bins);
      histogram.clear();
#pragma unroll 1
      for (ulong t = 0; t < task.end_tile; ++t) {
        const Footprint<C> at = Walk::footprint(p, task, t);
        if (is_interior<C>(at)) {
          count(histogram, weigher, range, shift, load_tile<C>(m, p, as_interior<C>(at)));
        } else if (at.inside) {
          count(histogram, weigher, range, shift, load_tile<C>(m, p, at));
        }
      }
      const Prefix prefix = histogram.scan();
      if (!target) target = weigher.target(prefix.total);
      if (!target) return otherwise;
      const Crossing crossing = histogram.find(prefix, target);
      target = crossing.remaining;
      range.high = int(uint(range.high) - (crossing.bin << shift));
      range.low = int(uint(range.high) - smaller(range.span(), (1u << shift) - 1));
    } while (range.span() > 0);
    return range.high;
  }

  static float cutoff(RankRange range, Settings s, Memory m, constant Params& p, Task task) {
    const float peak = Rank::value(range.high);
    const float temperature = s.real(SampleFields::temperature);
    const float top_p = s.real(SampleFields::top_p);
    const bool drawable = peak > -INFINITY && temperature >= 0.0f && temperature < INFINITY;
    if (!drawable || metal::isnan(top_p)) return NAN;
    if (temperature == 0.0f) return peak;

    const int none = Rank::of(-INFINITY);
    const uint top_k = s.low(SampleFields::top_k);
    int rank = none;
    if (top_k > 0 && top_k < p.along.size) rank = select(ByCount{top_k}, range, none, m, p, task);
    if (top_p < 1.0f) {
      // As fine as lets the whole row's weight fit 63 bits.
      const float unit = float(ulong(1) << (31 + metal::clz(uint(p.along.size))));
      const ByMass weigher = {Scorer::of(peak, temperature), top_p, unit};
      rank = select(weigher, {larger(rank, range.low), range.high}, none, m, p, task);
    }
    return rank == none ? -kLargest : Rank::value(rank);
  }

  static void run(Memory m, const device uint* sets, Outputs out, constant Params& p, ulong group,
                  uint tid) {
    static_assert(C::lanes == C::threads, "a group has one row");
    const Task task = assign<Walk>(p, group, tid);
    const Settings settings = Settings::nth(sets, task.start.line[0], C::fields);
    const RankRange range = accumulate<Walk>(Extent<C>(), m, p, task).at[0];
    const Array<float, 2> values = {{Rank::value(range.high), cutoff(range, settings, m, p, task)}};
    if (tid == 0) write_values(out, task.line, values);
  }
};

}  // namespace jmo
