// The first step of top-k on long rows, which finds the max of each block of a row. Any number of
// threadgroups can share this step.
//
// A row's top k entries lie in the k blocks with the highest maxima, if the earlier of two equal
// maxima counts as higher. The next step therefore reads only those blocks, whatever the row holds.
#pragma once

#include "kernels/lines/tile.h"
#include "kernels/top_k/order.h"

namespace jmo {

// A block is one tile, and has a team to itself. The kernel writes the key of each block's max to
// the workspace, row by row.
template <typename Walk>
struct BlockMaxima {
  using C = typename Walk::Config;

  static inline uint tile_max(Tile<C> tile) {
    Array<uint, Walk::run_size> keys;
#pragma unroll
    for (int e = 0; e < Walk::run_size; ++e) {
      const uint key = Keys<typename C::Input>::of(tile.input.at[e / C::width].get(e % C::width));
      keys.at[e] = tile.has(e) ? key : 0;
    }
    return pairwise<Greatest<U32>>(keys);
  }

  static inline void run(Memory m, Selected, constant Params& p, ulong group, uint tid) {
    static_assert(C::lanes <= 32, "a team combines by shuffles");
    const ulong block = group * (C::threads / C::lanes) + Walk::team(tid);
    Task task = {};
    task.lane = Walk::lane(tid);
    task.line = quotient(block, p.tiles);
    task.exists = task.line < p.lines;
    task.start.input = task.line * p.inner_dim.size;
    const Footprint<C> at = Walk::footprint(p, task, block - task.line * p.tiles);
    const uint own = is_interior<C>(at) ? tile_max(load_tile<C>(m, p, as_interior<C>(at)))
                                        : tile_max(load_tile<C>(m, p, at));
    const uint key = combine_lanes<1, C::lanes, Greatest<U32>>(own);
    if (task.exists && task.lane == 0) reinterpret_cast<device uint*>(m.workspace)[block] = key;
  }
};

}  // namespace jmo
