// A group's histogram of 64-bit weights, in threadgroup memory. Integer sums do not depend on their
// order, so atomics give the same bits on every run.
#pragma once

#include "kernels/lib/collectives.h"

namespace jmo {

// Where a running total, taken from the first bin on, reaches its target.
struct Crossing {
  ulong remaining;  // of the target, at the start of the bin
  uint bin;
};

// The weight of all the bins, and of those that belong to earlier threads.
struct Prefix {
  ulong before;
  ulong total;
};

// A round is clear(), any number of add(), scan() and find(). All but add() hold a barrier, so
// every thread must call them.
template <typename C>
struct Histogram {
  static constant constexpr int own_bins = C::bins / C::threads;

  struct Storage {
    ulong simdgroup_totals[32];
    Crossing crossing;
    uint low[C::bins];
    uint high[C::bins];
  };
  static_assert(sizeof(Storage) <= C::histogram_bytes, "the planner left too little memory");

  // Volatile, because wgpu reports that an M1 can move reads of such an argument over a barrier.
  volatile threadgroup Storage* storage;
  uint tid;

  static Histogram in(threadgroup uchar* shared, uint tid) {
    return {reinterpret_cast<threadgroup Storage*>(shared), tid};
  }

  void clear() const {
#pragma unroll
    for (int i = 0; i < own_bins; ++i) {
      storage->low[tid * own_bins + i] = 0;
      storage->high[tid * own_bins + i] = 0;
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }

  // Metal has no 64-bit atomic sum, so whoever overflows the low word carries.
  void add(uint bin, ulong weight) const {
    const uint low = uint(weight);
    const uint high = uint(weight >> 32) + uint(fetch_add(storage->low + bin, low) > ~low);
    if (high) fetch_add(storage->high + bin, high);
  }

  Prefix scan() const {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    ulong sum = 0;
#pragma unroll
    for (int i = 0; i < own_bins; ++i) sum += own(i);
    const Prefix lanes = scan_lanes(sum);
    if (tid % 32 == 0) storage->simdgroup_totals[tid / 32] = lanes.total;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    // Each lane stands for one SIMD group.
    const ulong other = tid % 32 < uint(C::threads / 32) ? storage->simdgroup_totals[tid % 32] : 0;
    const ulong earlier = combine_lanes<1, 32, Plus<U64>>(tid % 32 < tid / 32 ? other : 0);
    return {earlier + lanes.before, combine_lanes<1, 32, Plus<U64>>(other)};
  }

  // The target must be from 1 to the total, so that exactly one bin crosses it.
  Crossing find(Prefix prefix, ulong target) const {
    ulong before = prefix.before;
#pragma unroll
    for (int i = 0; i < own_bins; ++i) {
      const ulong after = before + own(i);
      if (before < target && target <= after) {
        storage->crossing.remaining = target - before;
        storage->crossing.bin = tid * own_bins + i;
      }
      before = after;
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    return {storage->crossing.remaining, storage->crossing.bin};
  }

  Prefix scan_lanes(ulong weight) const {
    Prefix prefix = {0, weight};
#pragma unroll
    for (uint distance = 1; distance < 32; distance *= 2) {
      const ulong other = across(prefix.total, ushort(distance));
      prefix = {prefix.before + (tid & distance ? other : 0), prefix.total + other};
    }
    return prefix;
  }

  ulong own(int i) const {
    return ulong(storage->high[tid * own_bins + i]) << 32 | storage->low[tid * own_bins + i];
  }

  static uint fetch_add(volatile threadgroup uint* word, uint value) {
    return metal::atomic_fetch_add_explicit(
        reinterpret_cast<volatile threadgroup metal::atomic_uint*>(word), value,
        metal::memory_order_relaxed);
  }
};

}  // namespace jmo
