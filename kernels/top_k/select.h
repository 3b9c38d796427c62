// Top-k by radix selection. The kernel searches for the k-th highest rank, gathers the entries from
// there up, and sorts only those.
#pragma once

#include "kernels/lib/search.h"
#include "kernels/lines/task.h"
#include "kernels/top_k/order.h"

namespace jmo {

// Blocks and Entries are the two sources that a selection can choose from. In each, rank(i) gives
// the rank of item i, or zero if there is no such item.

struct Blocks {
  const device uint* maxima;
  Ranking<ulong> ranking;
  uint size;

  inline ulong rank(uint i) const { return i < size ? ranking.of(maxima[i], i) : 0; }
};

// The entries of a row. If C::block is not zero, only the entries in the listed blocks count.
template <typename C>
struct Entries {
  using E = typename C::Input;

  const device uchar* row;
  const device uint* list;
  uint front_padding;  // The first block starts this many elements before the row.
  Ranking<ulong> ranking;
  uint size;

  inline ulong rank(uint i) const {
    constexpr uint block = C::block ? C::block : 1;
    if (i >= size) return 0;
    const uint position = C::block ? list[i / block] * block + i % block - front_padding : i;
    if (position >= ranking.length) return 0;
    return ranking.of(Keys<E>::of(load_pack<E, 1>(row, position).get(0)), position);
  }
};

// A threadgroup takes one row. Every value that controls a loop with a barrier in it is the same in
// all the group's threads.
template <typename Walk>
struct Select {
  using C = typename Walk::Config;
  using E = typename C::Input;
  using Range = Search<C, ulong, uint>;

  struct Storage {
    ulong batch[C::batch];
    uint gathered;
  };
  static_assert(sizeof(Storage) <= C::batch_bytes, "the planner left too little memory");

  // The storage is volatile for the same reason as in lib/histogram.h.
  volatile threadgroup Storage* storage;
  Histogram<C, U32> histogram;
  uint tid;

  // Count, List and Gather are the three things that visit() can do with the ranks in a range.

  struct Count {
    Histogram<C, U32> histogram;
    Range range;

    inline void take(ulong rank) const { histogram.count(range.bin(rank)); }
  };

  struct List {
    volatile threadgroup Storage* storage;
    device uint* list;
    Ranking<ulong> ranking;

    inline void take(ulong rank) const {
      list[fetch_add(&storage->gathered, 1)] = ranking.position(rank);
    }
  };

  struct Gather {
    volatile threadgroup Storage* storage;

    inline void take(ulong rank) const { storage->batch[fetch_add(&storage->gathered, 1)] = rank; }
  };

  template <typename Source, typename Taker>
  inline void visit(Source source, Range range, Taker taker) const {
#pragma unroll 1
    for (uint first = tid; first < source.size; first += C::depth * C::threads) {
      ulong ranks[C::depth];
#pragma unroll
      for (int k = 0; k < C::depth; ++k) ranks[k] = source.rank(first + k * C::threads);
#pragma unroll
      for (int k = 0; k < C::depth; ++k) {
        if (range.holds(ranks[k])) taker.take(ranks[k]);
      }
    }
  }

  // Passes the `count` highest ranks between `low` and `high` to the taker, in any order. Returns a
  // threshold that those ranks reach and the others do not. Every thread must call this function.
  template <typename Source, typename Taker>
  inline ulong take_top(Source source, ulong low, ulong high, uint count, Taker taker) const {
    if (tid == 0) storage->gathered = 0;
    Range range = {high, high - low, count};
    for (bool is_exact = false; !is_exact;) {
      histogram.clear();
      visit(source, range, Count{histogram, range});
      const Crossing<uint> crossing = histogram.find(histogram.scan(), range.target);
      is_exact = crossing.remaining == crossing.weight;
      range = range.narrowed(crossing);
    }
    visit(source, Range{high, high - range.low(), count}, taker);
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
    return range.low();
  }

  // Sorts the batch with a bitonic network, highest rank first. Every thread must call this
  // function.
  inline void sort_batch() const {
#pragma unroll 1
    for (uint run = 2; run <= uint(C::batch); run *= 2) {
#pragma unroll 1
      for (uint distance = run / 2; distance > 0; distance /= 2) {
        for (uint pair = tid; pair < uint(C::batch / 2); pair += C::threads) {
          const uint i = 2 * pair - (pair & (distance - 1));
          const ulong a = storage->batch[i], b = storage->batch[i + distance];
          if ((a < b) != ((i & run) == 0)) continue;
          storage->batch[i] = b;
          storage->batch[i + distance] = a;
        }
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      }
    }
  }

  static inline void run(Memory m, Selected out, constant Params& p, ulong line, uint tid) {
    const Select self = {reinterpret_cast<threadgroup Storage*>(m.shared),
                         Histogram<C, U32>::in(m.shared + C::batch_bytes, tid), tid};
    const uint length = uint(p.inner_dim.size), k = p.selected;
    const Offsets start = {line * length};
    const Ranking<ulong> ranking = Ranking<ulong>::over(length);
    Entries<C> entries = {m.input + start.input * sizeof(typename E::Bits), nullptr,
                          Walk::front_padding(start), ranking, length};

    ulong low = 1;
    if (C::block) {
      // The workspace holds the block maxima of all the rows, and then each row's list of blocks.
      device uint* maxima = reinterpret_cast<device uint*>(m.workspace);
      device uint* list = maxima + (p.lines * p.tiles + line * k);
      const Ranking<ulong> by_max = Ranking<ulong>::over(uint(p.tiles));
      const ulong least =
          self.take_top(Blocks{maxima + line * p.tiles, by_max, uint(p.tiles)}, 1,
                        by_max.of(Keys<E>::highest, 0), k, List{self.storage, list, by_max});
      low = ranking.of(by_max.key(least), length - 1);
      entries.list = list;
      entries.size = k * C::block;
    }

    // If k is too large to sort at once, the results are taken in batches, each from below the
    // batch before.
    ulong high = ranking.of(Keys<E>::highest, 0);
#pragma unroll 1
    for (uint done = 0; done < k; done += C::batch) {
      const uint count = smaller(k - done, uint(C::batch));
      for (uint i = tid; i < uint(C::batch); i += C::threads) self.storage->batch[i] = 0;
      high = self.take_top(entries, low, high, count, Gather{self.storage}) - 1;
      self.sort_batch();
      for (uint i = tid; i < count; i += C::threads) {
        const ulong rank = self.storage->batch[i];
        out.write<E>(line * k + done + i, ranking.key(rank), ranking.position(rank));
      }
    }
  }
};

}  // namespace jmo
