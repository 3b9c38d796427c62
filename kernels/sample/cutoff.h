// The first step of sampling, which finds each row's cutoff: the least value that may be drawn. It
// runs one radix selection for top-k, and then one for top-p.
#pragma once

#include "kernels/lib/search.h"
#include "kernels/lines/stream.h"
#include "kernels/reduce/reduce.h"
#include "kernels/sample/filters.h"

namespace jmo {

// Maps the values of a float dtype to integers in the same order, so that neighbouring values get
// consecutive integers. NaN ranks above everything else.
template <typename E>
struct Ranks {
  static constant constexpr int unused_bits = 23 - E::fraction_bits;

  static inline int of(float x) {
    const int magnitude = int((as_type<uint>(x) & 0x7fffffff) >> unused_bits);
    return as_type<int>(x) < 0 && !metal::isnan(x) ? -magnitude : magnitude;
  }

  static inline float value(int rank) {
    return as_type<float>(rank < 0 ? uint(-rank) << unused_bits | 0x80000000
                                   : uint(rank) << unused_bits);
  }
};

struct alignas(8) RankRange {
  int low;
  int high;
};

inline RankRange shuffle_xor(RankRange r, ushort d) {
  return {shuffle_xor(r.low, d), shuffle_xor(r.high, d)};
}

// The operator that finds the lowest and highest rank among the entries above -inf.
template <typename C>
struct Extent {
  using Value = float;
  using State = RankRange;
  using Rank = Ranks<typename C::Input>;

  inline float lift(Element<C> e) const { return e.x; }
  inline float neutral() const { return -INFINITY; }
  inline State identity() const { return {Rank::of(INFINITY), Rank::of(-INFINITY)}; }

  template <typename R>
  inline State fold(State range, R run) const {
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      const int rank = Rank::of(run.values.at[i]);
      if (run.values.at[i] != -INFINITY) range = merge(range, {rank, rank});
    }
    return range;
  }

  inline State merge(State a, State b) const {
    return {smaller(a.low, b.low), larger(a.high, b.high)};
  }
};

// ByCount and ByMass give an entry its weight in the searches for top-k and for top-p.

struct ByCount {
  template <typename H>
  inline void add(H histogram, uint bin, float) const {
    histogram.count(bin);
  }
};

struct ByMass {
  Scorer scorer;
  float unit;  // The row max has this weight.

  template <typename H>
  inline void add(H histogram, uint bin, float x) const {
    histogram.add(bin, ulong(metal::precise::exp2(scorer.score(x) * kLog2E) * unit));
  }
};

// Records how far a row's searches have come. It is the same in all the threads that share the row,
// so they all take the same branches and loops.
template <typename C>
struct Progress {
  using Rank = Ranks<typename C::Input>;
  enum { kByCount, kByMass, kDone };

  // The search's target is zero until its first round has found the total weight.
  Search<C, uint, ulong> search;
  RankRange extent;
  // This is the cutoff so far, as a rank.
  int cutoff;
  int stage;

  static inline Progress start(RankRange extent, Filters f, ulong length) {
    const Progress fresh = {{}, extent, Rank::of(-INFINITY), kDone};
    if (!f.can_draw(fresh.row_max()) || f.temperature == 0.0f) return fresh;
    return f.top_k > 0 && f.top_k < length ? fresh.at(kByCount) : fresh.after_top_k(f);
  }

  inline float row_max() const { return Rank::value(extent.high); }
  inline bool is_done() const { return stage == kDone; }

  inline Progress at(int next) const {
    const uint span = uint(extent.high) - uint(larger(cutoff, extent.low));
    return {{uint(extent.high), span, 0}, extent, cutoff, next};
  }

  inline Progress after_top_k(Filters f) const { return at(f.top_p < 1.0f ? kByMass : kDone); }

  // Narrows the search by a finished histogram. Every thread must call this function.
  inline Progress after_round(Histogram<C, U64> histogram, Filters f) const {
    const Prefix<ulong> prefix = histogram.scan();
    const ulong target = search.target      ? search.target
                         : stage == kByMass ? f.mass_to_keep(prefix.total)
                                            : f.count_to_keep(prefix.total);
    if (!target) return after_top_k(f);
    Progress next = {search.narrowed(histogram.find(prefix, target)), extent, cutoff, stage};
    if (next.search.span > 0) return next;
    next.cutoff = int(next.search.high);
    return stage == kByMass ? next.at(kDone) : next.after_top_k(f);
  }

  inline float result(Filters f) const {
    if (!f.can_draw(row_max())) return NAN;
    if (f.temperature == 0.0f) return row_max();
    return larger(Rank::value(cutoff), f.min_p_cutoff(row_max()));
  }
};

// One threadgroup's share of a round, which adds the weights of its tiles to the histogram.
template <typename Walk>
struct Round {
  using C = typename Walk::Config;
  using Rank = Ranks<typename C::Input>;

  Histogram<C, U64> histogram;
  Search<C, uint, ulong> search;

  template <typename Weigher>
  inline void add_tile(Weigher weigher, Tile<C> tile) const {
    // After the first round few entries are in range, and comparing floats is the quickest way to
    // rule out the rest.
    const float low = Rank::value(int(search.low()));
    const float high = Rank::value(int(search.high));
#pragma unroll
    for (int e = 0; e < Walk::run_size; ++e) {
      const float x = tile.element(e).x;
      if (!(tile.has(e) && x >= low && x <= high)) continue;
      // Those comparisons may have treated a subnormal as zero, so the rank is tested too.
      const uint rank = uint(Rank::of(x));
      if (search.holds(rank)) weigher.add(histogram, search.bin(rank), x);
    }
  }

  template <typename Weigher>
  inline void add_tiles(Weigher weigher, Memory m, constant Params& p, Task task) const {
#pragma unroll 1
    for (ulong t = task.first_tile; t < task.end_tile; ++t) {
      const Footprint<C> at = Walk::footprint(p, task, t);
      if (is_interior<C>(at)) {
        add_tile(weigher, load_tile<C>(m, p, as_interior<C>(at)));
      } else if (at.inside) {
        add_tile(weigher, load_tile<C>(m, p, at));
      }
    }
  }

  // Every thread must call this function.
  static inline void run(Histogram<C, U64> histogram, Progress<C> progress, Filters f, Memory m,
                         constant Params& p, Task task) {
    const Round round = {histogram, progress.search};
    histogram.clear();
    if (progress.stage == Progress<C>::kByCount) return round.add_tiles(ByCount(), m, p, task);
    // The unit is as large as it can be while the weight of a whole row still fits in 63 bits.
    const float unit = float(ulong(1) << (63 - bit_width(p.inner_dim.size)));
    round.add_tiles(ByMass{Scorer::of(progress.row_max(), f.temperature), unit}, m, p, task);
  }
};

// The workspace through which the launches of a split search pass on one row's progress. Step s
// reads what step s - 1 left, adds to a histogram of its own, and clears the histogram for step s +
// 1.
template <typename C>
struct Handover {
  struct Storage {
    Progress<C> progress[2];
    uint sums[3][2 * C::bins];
  };
  static_assert(sizeof(Storage) <= C::handover_bytes, "the planner left too little workspace");

  device Storage* storage;

  // In the workspace, the rows' handovers come after the saved extents of all their parts.
  static inline Handover of(Memory m, constant Params& p, Task task) {
    const ulong offset = p.lines * p.parts * C::state_bytes + task.line * C::handover_bytes;
    return {reinterpret_cast<device Storage*>(m.workspace + offset)};
  }

  inline device Progress<C>* progress(uint step) const { return storage->progress + step % 2; }
  inline device uint* sums(uint step) const { return storage->sums[step % 3]; }

  inline void clear(uint step, Task task) const {
    if (task.part != 0) return;
    for (uint i = task.tid; i < uint(2 * C::bins); i += C::threads) sums(step)[i] = 0;
  }
};

// The kernel that finds the cutoffs. A threadgroup usually takes a whole row. With few long rows it
// takes a part of one, and there are several launches. The first finds the extent of each part.
// Each of the next runs one round, which the parts share. The last takes whole rows, and runs any
// rounds that are left.
template <typename Walk>
struct Cutoff {
  using C = typename Walk::Config;

  static inline Progress<C> so_far(Histogram<C, U64> histogram, Filters f, Memory m,
                                   constant Params& p, Task task) {
    if (!C::resumes || p.step == 0) {
      return Progress<C>::start(accumulate<Walk>(Extent<C>(), m, p, task).at[0], f,
                                p.inner_dim.size);
    }
    const Handover<C> handover = Handover<C>::of(m, p, task);
    const Progress<C> saved = *handover.progress(p.step - 1);
    if (saved.is_done()) return saved;
    histogram.load(handover.sums(p.step - 1));
    return saved.after_round(histogram, f);
  }

  static inline void run(Memory m, const device uint* all_settings, Outputs out, constant Params& p,
                         ulong group, uint tid) {
    static_assert(C::lanes == C::threads, "a group has one row");
    const Task task = assign<Walk>(p, group, tid);
    if (C::suspends) {
      suspend<Walk, Extent<C>>(m, p, task, accumulate<Walk>(Extent<C>(), m, p, task));
      return Handover<C>::of(m, p, task).clear(0, task);
    }
    const Filters f = Filters::nth<C>(all_settings, task.start.line[0]);
    const Histogram<C, U64> histogram = Histogram<C, U64>::in(m.shared + C::scratch_bytes, tid);
    Progress<C> progress = so_far(histogram, f, m, p, task);

    if (C::resumes && p.part_tiles < p.tiles) {
      const Handover<C> handover = Handover<C>::of(m, p, task);
      if (task.part == 0 && tid == 0) *handover.progress(p.step) = progress;
      if (progress.is_done()) return;
      handover.clear(p.step + 1, task);
      Round<Walk>::run(histogram, progress, f, m, p, task);
      return histogram.add_to(handover.sums(p.step));
    }
    while (!progress.is_done()) {
      Round<Walk>::run(histogram, progress, f, m, p, task);
      progress = progress.after_round(histogram, f);
    }
    const Array<float, 2> values = {{progress.row_max(), progress.result(f)}};
    if (tid == 0) write_values(out, task.line, values);
  }
};

}  // namespace jmo
