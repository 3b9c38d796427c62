// The walk over lines that are strided in memory, as when the first axis of a matrix is reduced.
// Here a team's line is a pack of adjacent columns, and each column has a result of its own.
// Adjacent threads belong to different teams, so that they read adjacent memory.
//
// If the array's rows do not start on aligned addresses, the planner may treat each C::bundle
// consecutive rows as one long row that does, called a bundle. Each column of the array is then
// spread over C::bundle columns of the walk, and a later launch merges their states.
#pragma once

#include "kernels/lib/collectives.h"
#include "kernels/lines/tile.h"

namespace jmo {

template <typename C>
struct Columns {
  using Config = C;
  static constant constexpr int results = C::width;
  static constant constexpr int run_size = C::depth;
  static constant constexpr int teams = C::threads / C::lanes;

  static inline uint lane(uint tid) { return tid / teams; }
  static inline uint team(uint tid) { return tid % teams; }

  static inline uint run_bits(uint set, int column) {
    if (C::width == 1) return set;
    uint bits = 0;
#pragma unroll
    for (int k = 0; k < C::depth; ++k) bits |= (pack_bits<C>(set, k) >> column & 1) << k;
    return bits;
  }

  static inline Footprint<C> footprint(constant Params& p, Task task, ulong tile) {
    const Dim inner_dim = p.inner_dim;
    Footprint<C> at = {};
    at.first_slot = first_slot<C>(task, tile);
    // The clamp also keeps the offsets from being linear in `tile`. If they were, compilers would
    // carry every pack's offset from one tile to the next, and run out of registers.
    const ulong first = smaller(at.first_slot, ulong(p.slots));
    Offsets here = advance(task.start, inner_dim, first);
#pragma unroll
    for (int k = 0; k < C::depth; ++k) {
      if (C::nested) {
        const SegmentSlot found = find_segment(p, task, at.first_slot + k * C::lanes);
        here = advance(found.start, inner_dim, found.slot);
      }
      at.offset[k] = here.input;
      at.mask_offset[k] = here.mask;
      here = advance(here, inner_dim, C::lanes);
    }
    const uint room =
        task.exists ? uint(smaller(ulong(p.slots - first), ulong(C::depth * C::lanes))) : 0;
    at.inside = at.visible = low_bits((room + C::lanes - 1) / C::lanes * C::width);
    if (C::bundle > 1 && at.offset[C::depth - 1] + C::width > p.elements) {
      // The last bundle may have fewer rows than the others, so it can end inside a pack.
      at.near_end = true;
#pragma unroll
      for (int k = 0; k < C::depth; ++k) {
        const ulong left = p.elements - smaller(at.offset[k], ulong(p.elements));
        const uint beyond = low_bits(C::width) & ~low_bits(int(smaller(left, ulong(C::width))));
        at.inside = at.visible &= ~(beyond << (k * C::width));
      }
    }
    return at;
  }

  static inline ulong ordinal(ulong first_slot, uint i) { return first_slot + i * C::lanes; }
  static inline ulong position(constant Params&, Task, ulong ordinal) { return ordinal; }

  // Merges the states of a team's lanes, and gives every lane the result. Every thread of the group
  // must call this function, and at most once.
  template <typename Op, typename State>
  static inline Array<State, C::width> combine(Op op, Array<State, C::width> states, Memory m,
                                               uint tid) {
#pragma unroll
    for (int c = 0; c < C::width; ++c) states.at[c] = merge_lanes<teams, 32>(op, states.at[c]);

    // The shuffles have merged the lanes within each SIMD group. The group now consists of layers
    // of threads, and each layer holds one state for each of the group's columns.
    constexpr int layer_threads = teams < 32 ? 32 : teams;
    constexpr int layers = C::threads / layer_threads;
    constexpr int columns = teams * C::width;
    static_assert(layers == 1 || layers * columns * sizeof(State) <= C::scratch_bytes,
                  "the planner left too little scratch");
    if (layers == 1) return states;

    threadgroup State* scratch = reinterpret_cast<threadgroup State*>(m.shared);
    if (tid % layer_threads < uint(teams)) {
#pragma unroll
      for (int c = 0; c < C::width; ++c) {
        scratch[tid / layer_threads * columns + c * teams + team(tid)] = states.at[c];
      }
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    for (uint column = tid; column < uint(columns); column += C::threads) {
      State state = scratch[column];
      for (int layer = 1; layer < layers; ++layer) {
        const State other = scratch[layer * columns + column];
        state = op.merge(state, other);
      }
      scratch[column] = state;
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
#pragma unroll
    for (int c = 0; c < C::width; ++c) states.at[c] = scratch[c * teams + team(tid)];
    return states;
  }
};

}  // namespace jmo
