// The walk over lines that are contiguous in memory, as when the last axis is reduced. Adjacent
// threads form a team, and take adjacent packs.
//
// Packs are aligned in the array, not in the row: a row's slots count from the multiple of C::frame
// elements at or before its start. If the row length is not a multiple of C::frame, the rows are
// called ragged, and a row may start partway into its first packs.
#pragma once

#include "kernels/lib/collectives.h"
#include "kernels/lines/tile.h"

namespace jmo {

inline constexpr int power_of_two_from(int n) {
  int power = 1;
  while (power < n) power *= 2;
  return power;
}

template <typename C>
struct Rows {
  using Config = C;
  static constant constexpr int results = 1;
  static constant constexpr int run_size = C::depth * C::width;

  static inline uint lane(uint tid) { return tid % C::lanes; }
  static inline uint team(uint tid) { return tid / C::lanes; }
  static inline uint run_bits(uint set, int) { return set; }

  // Returns how many elements of the row's first frame come before the row.
  static inline uint front_padding(Offsets start) {
    return C::ragged ? uint(start.input % C::frame) : 0;
  }

  // Returns a bit for each element that lies in [0, end), among `Count` packs that are C::lanes
  // slots apart and begin at position `first`.
  template <int Count, bool Whole>
  static inline uint within(long first, ulong end) {
    const int step = C::lanes * C::width;
    const int room = int(smaller(larger(long(end) - first, long(0)), long(Count * step)));
    uint set = 0;
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      const uint bits = Whole ? (room > k * step ? low_bits(C::width) : 0)
                              : (1u << up_to(room - k * step, C::width)) - 1;
      set |= bits << (k * C::width);
    }
    return C::ragged && first < 0 ? set & ~0u << smaller(uint(-first), uint(C::width)) : set;
  }

  static inline Footprint<C> footprint(constant Params& p, Task task, ulong tile) {
    static_assert(C::resumes || C::lanes * C::width >= C::frame,
                  "only a lane's first pack can start before the row");
    Footprint<C> at = {};
    at.first_slot = first_slot<C>(task, tile);
    if (C::nested) {
#pragma unroll
      for (int k = 0; k < C::depth; ++k) {
        const ulong slot = at.first_slot + k * C::lanes;
        const SegmentSlot found = find_segment(p, task, slot);
        const long first = long(found.slot * C::width) - front_padding(found.start);
        place(at, k, p, found.start, first);
        const ulong end = task.exists && slot < p.slots ? p.inner_dim.size : 0;
        at.inside |= within<1, !C::ragged>(first, end) << (k * C::width);
      }
      at.visible = at.inside;
      return at;
    }
    const long first = long(at.first_slot * C::width) - front_padding(task.start);
#pragma unroll
    for (int k = 0; k < C::depth; ++k) place(at, k, p, task.start, first + k * C::lanes * C::width);
    at.inside = within<C::depth, !C::ragged>(first, task.exists ? p.inner_dim.size : 0);
    at.visible = C::limited ? within<C::depth, false>(first, task.visible) : at.inside;
    return at;
  }

  static inline void place(thread Footprint<C>& at, int k, constant Params& p, Offsets start,
                           long first) {
    at.offset[k] = start.input + ulong(first);
    // The offsets ascend, so only the last pack need be tested.
    if (k == C::depth - 1) at.near_end = at.offset[k] + C::width > p.elements;
    at.mask_offset[k] = start.mask + (p.mask_step ? ulong(first) : 0);
  }

  static inline ulong ordinal(ulong first_slot, uint i) {
    return first_slot * C::width + (i / C::width * (C::lanes * C::width) + i % C::width);
  }

  static inline ulong position(constant Params& p, Task task, ulong ordinal) {
    if (!C::nested) return ordinal - front_padding(task.start);
    const SegmentSlot found = find_segment(p, task, ordinal / C::width);
    return found.segment * p.inner_dim.size + found.slot * C::width + ordinal % C::width -
           front_padding(found.start);
  }

  // Merges the states of a team's lanes, and gives every lane the result. Every thread of the group
  // must call this function, and at most once.
  template <typename Op, typename State>
  static inline Array<State, 1> combine(Op op, Array<State, 1> states, Memory m, uint tid) {
    constexpr int simdgroups = (C::lanes + 31) / 32;  // A team spans this many SIMD groups.
    static_assert(simdgroups == 1 || C::threads / 32 * sizeof(State) <= C::scratch_bytes,
                  "the planner left too little scratch");
    State state = merge_lanes<1, C::lanes / simdgroups>(op, states.at[0]);
    if (simdgroups > 1) {
      threadgroup State* scratch = reinterpret_cast<threadgroup State*>(m.shared);
      if (tid % 32 == 0) scratch[tid / 32] = state;
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      constexpr int padded = power_of_two_from(simdgroups);
      const uint other = tid % padded;
      state = op.identity();
      if (other < uint(simdgroups)) state = scratch[team(tid) * simdgroups + other];
      state = merge_lanes<1, padded>(op, state);
    }
    return {{state}};
  }
};

}  // namespace jmo
