// The histogram that a threadgroup builds in threadgroup memory during a radix selection (see
// search.h). Its weights are integers, whose sums do not depend on their order, so atomic additions
// give the same bits on every run.
#pragma once

#include "kernels/lib/collectives.h"

namespace jmo {

// These two functions add to a word atomically, and return its previous value.
inline uint fetch_add(volatile threadgroup uint* word, uint value) {
  return metal::atomic_fetch_add_explicit(
      reinterpret_cast<volatile threadgroup metal::atomic_uint*>(word), value,
      metal::memory_order_relaxed);
}

inline uint fetch_add(device uint* word, uint value) {
  return metal::atomic_fetch_add_explicit(
      reinterpret_cast<volatile device metal::atomic_uint*>(word), value,
      metal::memory_order_relaxed);
}

// The bin in which a running total, taken from the first bin on, reaches its target.
template <typename Weight>
struct Crossing {
  Weight remaining;  // This much of the target is left at the start of the bin.
  Weight weight;     // This is the weight of the bin itself.
  uint bin;
};

// A thread's result from a prefix sum: the weight of the bins that belong to earlier threads, and
// the weight of all the bins.
template <typename Weight>
struct Prefix {
  Weight before;
  Weight total;
};

// One round of a search calls clear(), then count() or add() any number of times, then scan() and
// find(). Every thread of the group must call clear(), scan() and find(). E is the dtype of a
// weight, U32 or U64.
template <typename C, typename E>
struct Histogram {
  using Weight = typename E::Value;
  static constant constexpr int own_bins = C::bins / C::threads;
  static constant constexpr int words = sizeof(Weight) / sizeof(uint);
  static constant constexpr int pitch = C::bins + C::bins / 32;

  struct Storage {
    Weight simdgroup_totals[32];
    Crossing<Weight> crossing;
    uint bins[words * pitch];  // All the low words come before the high words.
  };
  static_assert(sizeof(Storage) <= C::histogram_bytes, "the planner left too little memory");

  // The storage is volatile because wgpu reports that an M1 can move reads of a threadgroup
  // argument across a barrier.
  volatile threadgroup Storage* storage;
  uint tid;

  static inline Histogram in(threadgroup uchar* shared, uint tid) {
    return {reinterpret_cast<threadgroup Storage*>(shared), tid};
  }

  // Returns word w of a bin. A word of padding after every 32 bins puts the threads' own bins in
  // different memory banks.
  inline volatile threadgroup uint* word(uint bin, int w) const {
    return storage->bins + (w * pitch + bin + bin / 32);
  }

  inline Weight at(uint bin) const {
    return Weight(words == 2 ? ulong(*word(bin, 1)) << 32 | *word(bin, 0) : *word(bin, 0));
  }

  inline void clear() const {
#pragma unroll
    for (int i = 0; i < own_bins * words; ++i) *word(tid * own_bins + i / words, i % words) = 0;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }

  // Adds one to a bin. No row has 2^32 entries, so the low word never overflows.
  inline void count(uint bin) const { fetch_add(word(bin, 0), 1); }

  // Adds a 64-bit weight to a bin. Metal has no 64-bit atomic addition, so the thread that
  // overflows the low word carries into the high word.
  inline void add(uint bin, ulong weight) const {
    const uint low = uint(weight);
    const uint high = uint(weight >> 32) + uint(fetch_add(word(bin, 0), low) > ~low);
    if (high) fetch_add(word(bin, 1), high);
  }

  // Adds this histogram to one in device memory, which also has all its low words first.
  inline void add_to(device uint* sums) const {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    // All the additions of low words are issued before the thread waits for any carry.
    uint before[own_bins];
#pragma unroll
    for (int i = 0; i < own_bins; ++i) {
      const uint bin = i * C::threads + tid, low = *word(bin, 0);
      before[i] = low ? fetch_add(sums + bin, low) : 0;
    }
#pragma unroll
    for (int i = 0; i < own_bins; ++i) {
      const uint bin = i * C::threads + tid, low = *word(bin, 0);
      const uint high = *word(bin, 1) + uint(before[i] > ~low);
      if (high) fetch_add(sums + (C::bins + bin), high);
    }
  }

  // Loads a histogram from device memory, in place of clear() and the additions.
  inline void load(const device uint* sums) const {
    uint loaded[own_bins * words];
#pragma unroll
    for (int i = 0; i < own_bins * words; ++i) loaded[i] = sums[i * C::threads + tid];
#pragma unroll
    for (int i = 0; i < own_bins * words; ++i) {
      *word(i % own_bins * C::threads + tid, i / own_bins) = loaded[i];
    }
  }

  inline Prefix<Weight> scan() const {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    Weight sum = 0;
#pragma unroll
    for (int i = 0; i < own_bins; ++i) sum += at(tid * own_bins + i);
    const Prefix<Weight> lanes = scan_lanes(sum);
    if (C::threads == 32) return lanes;
    if (tid % 32 == 0) storage->simdgroup_totals[tid / 32] = lanes.total;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    // Here lane i takes the total of SIMD group i.
    const Weight other = tid % 32 < uint(C::threads / 32) ? storage->simdgroup_totals[tid % 32] : 0;
    const Weight earlier = combine_lanes<1, 32, Plus<E>>(tid % 32 < tid / 32 ? other : Weight(0));
    return {earlier + lanes.before, combine_lanes<1, 32, Plus<E>>(other)};
  }

  // Finds the bin that crosses the target. The target must be from 1 to the total weight, so that
  // exactly one bin does.
  inline Crossing<Weight> find(Prefix<Weight> prefix, Weight target) const {
    Weight before = prefix.before;
#pragma unroll
    for (int i = 0; i < own_bins; ++i) {
      const Weight weight = at(tid * own_bins + i);
      if (before < target && target <= before + weight) {
        storage->crossing.remaining = target - before;
        storage->crossing.weight = weight;
        storage->crossing.bin = tid * own_bins + i;
      }
      before += weight;
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    return {storage->crossing.remaining, storage->crossing.weight, storage->crossing.bin};
  }

  inline Prefix<Weight> scan_lanes(Weight weight) const {
    Prefix<Weight> prefix = {0, weight};
#pragma unroll
    for (uint distance = 1; distance < 32; distance *= 2) {
      const Weight other = shuffle_xor(prefix.total, ushort(distance));
      prefix = {prefix.before + (tid & distance ? other : 0), prefix.total + other};
    }
    return prefix;
  }
};

}  // namespace jmo
