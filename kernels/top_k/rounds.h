// Top-k of short rows, as k rounds of argmax in registers. A row must fit in one tile, and its team
// in one SIMD group.
#pragma once

#include "kernels/lines/tile.h"
#include "kernels/top_k/order.h"

namespace jmo {

template <typename Walk>
struct Rounds {
  using C = typename Walk::Config;
  using E = typename C::Input;
  using Word = typename Choose<sizeof(typename E::Bits) == 4, U64, U32>::Type;
  using Rank = typename Word::Value;
  using Ranks = Array<Rank, Walk::run_size>;

  // Returns the team's highest rank below `last`, or the highest of all if `last` is zero.
  // Subtracting `last` makes the ranks below it wrap around to the top, so the entries already
  // taken need not be removed. Every lane must call this function.
  static inline Rank next(Ranks ranks, Rank last) {
#pragma unroll
    for (int e = 0; e < Walk::run_size; ++e) ranks.at[e] -= last;
    return last + combine_lanes<1, C::lanes, Greatest<Word>>(pairwise<Greatest<Word>>(ranks));
  }

  static inline void run(Memory m, Selected out, constant Params& p, ulong group, uint tid) {
    static_assert(C::lanes <= 32, "a team combines by shuffles");
    const Task task = assign<Walk>(p, group, tid);
    const Tile<C> tile = load_tile<C>(m, p, Walk::footprint(p, task, 0));
    const Ranking<Rank> ranking = {0xffff, 4 * sizeof(Rank)};
    Ranks ranks;
#pragma unroll
    for (int e = 0; e < Walk::run_size; ++e) {
      const uint key = Keys<E>::of(tile.input.at[e / C::width].get(e % C::width));
      ranks.at[e] = tile.has(e) ? ranking.of(key, uint(Walk::ordinal(tile.first_slot, e))) : 0;
    }

    // Each lane keeps one of the next few results, so that the team writes them together.
    Rank last = 0;
#pragma unroll 1
    for (uint done = 0; done < p.selected; done += C::lanes) {
      const uint count = smaller(uint(p.selected - done), uint(C::lanes));
      Rank own = 0;
#pragma unroll 1
      for (uint i = 0; i < count; ++i) {
        last = next(ranks, last);
        if (i == task.lane) own = last;
      }
      if (task.exists && task.lane < count) {
        out.write<E>(task.line * p.selected + done + task.lane, ranking.key(own),
                     ranking.position(own) - Walk::front_padding(task.start));
      }
    }
  }
};

}  // namespace jmo
