// The first pass over a line of any length, which folds its tiles into an operator's state.
// Reductions and softmax share it.
//
// Threadgroups cannot wait for each other, so a line that is split into parts takes several
// launches. A launch with C::suspends saves the states of each part in the workspace, and a launch
// with C::resumes starts from the saved states.
#pragma once

#include "kernels/lines/tile.h"

namespace jmo {

// Returns a pack's place in the stash, which is the threadgroup memory where softmax keeps tiles
// for its second pass. Each thread reads only the packs that it stashed, so no barrier is needed.
template <typename C>
inline threadgroup PackOf<C>* stash_slot(Memory m, Task task, ulong tile, int input, int k) {
  const uint row = (uint(tile) * C::inputs + input) * C::depth + k;
  return reinterpret_cast<threadgroup PackOf<C>*>(m.shared + C::scratch_bytes) +
         (row * C::threads + task.tid);
}

template <typename C>
inline bool is_stashed(constant Params& p, ulong tile) {
  return C::stashes && tile < p.stashed_tiles;
}

template <typename C>
inline void stash(Memory m, Task task, ulong t, Tile<C> tile) {
#pragma unroll
  for (int k = 0; k < C::depth; ++k) {
    *stash_slot<C>(m, task, t, 0, k) = tile.input.at[k];
    if (C::inputs == 2) *stash_slot<C>(m, task, t, 1, k) = tile.tangent.at[k];
  }
}

template <typename C>
inline Tile<C> unstash(Memory m, constant Params& p, Task task, ulong t, Footprint<C> at) {
  Tile<C> tile = {};
#pragma unroll
  for (int k = 0; k < C::depth; ++k) {
    tile.input.at[k] = *stash_slot<C>(m, task, t, 0, k);
    if (C::inputs == 2) tile.tangent.at[k] = *stash_slot<C>(m, task, t, 1, k);
  }
  tile.live = load_live<C>(m, p, at);
  return tile;
}

template <typename Walk, typename Op>
inline device States<Walk, Op>* saved_states(Memory m, constant Params& p, Task task) {
  static_assert(sizeof(typename Op::State) <= Walk::Config::state_bytes,
                "the planner left too little workspace");
  return reinterpret_cast<device States<Walk, Op>*>(m.workspace) + task.line * p.parts;
}

// Returns the saved states of the array's column that the column `bundled` belongs to. They are
// laid out for a later walk over single columns.
template <typename Walk, typename Op>
inline device typename Op::State* unbundled_states(Memory m, constant Params& p, ulong bundled) {
  const ulong column = bundled - quotient(bundled, p.columns) * p.columns;
  return reinterpret_cast<device typename Op::State*>(m.workspace) +
         column * p.parts * Walk::Config::bundle;
}

// Converts the state of a bundled column to that of the array's column. Only a state that holds a
// position changes, and it has an overload of its own.
template <typename State>
inline State unbundled(State state, uint, uint) {
  return state;
}

template <typename Walk, typename Op>
inline void suspend(Memory m, constant Params& p, Task task, States<Walk, Op> states) {
  constexpr int bundle = Walk::Config::bundle;
  if (!task.exists || task.lane != 0) return;
  if (bundle == 1) {
    saved_states<Walk, Op>(m, p, task)[task.part] = states;
    return;
  }
#pragma unroll
  for (int r = 0; r < Walk::results; ++r) {
    const ulong bundled = task.line * Walk::results + r;
    const uint row = uint(quotient(bundled, p.columns));
    unbundled_states<Walk, Op>(m, p, bundled)[task.part * bundle + row] =
        unbundled(states.at[r], bundle, row);
  }
}

template <typename Walk, typename Op, typename C>
inline States<Walk, Op> load_and_fold(Op op, States<Walk, Op> states, Memory m, constant Params& p,
                                      Task task, ulong t, Footprint<C> at) {
  const Tile<C> tile = load_tile<C>(m, p, at);
  if (is_stashed<C>(p, t)) stash<C>(m, task, t, tile);
  return fold_tile<Walk>(op, states, tile);
}

// Returns the thread's own states over its tiles before `end`. Every lane must call this function.
template <typename Walk, typename Op>
inline States<Walk, Op> fold_tiles(Op op, Memory m, constant Params& p, Task task, ulong end) {
  using C = typename Walk::Config;
  States<Walk, Op> states = identities<Walk>(op);
#pragma unroll 1
  for (ulong t = task.first_tile; t < end; ++t) {
    const Footprint<C> at = Walk::footprint(p, task, t);
    if (is_interior<C>(at)) {
      states = load_and_fold<Walk>(op, states, m, p, task, t, as_interior<C>(at));
    } else if (at.inside) {
      states = load_and_fold<Walk>(op, states, m, p, task, t, at);
    }
  }
  return states;
}

template <typename Walk, typename Op>
inline States<Walk, Op> resume(Op op, Memory m, constant Params& p, Task task) {
  States<Walk, Op> states = identities<Walk>(op);
  const uint partials = task.exists ? p.partials : 0;
  if (Walk::Config::bundle > 1) {
    // An earlier launch has merged all the states of each column into its first saved state.
#pragma unroll
    for (int r = 0; r < Walk::results; ++r) {
      if (task.lane >= partials) continue;
      states.at[r] = *unbundled_states<Walk, Op>(m, p, task.line * Walk::results + r);
    }
    return states;
  }
#pragma unroll 4
  for (uint part = task.lane; part < partials; part += Walk::Config::lanes) {
    const States<Walk, Op> saved = saved_states<Walk, Op>(m, p, task)[part];
#pragma unroll
    for (int r = 0; r < Walk::results; ++r) states.at[r] = op.merge(states.at[r], saved.at[r]);
  }
  return states;
}

// Returns the states of the team's line, or of its part of the line. Every thread must call this
// function.
template <typename Walk, typename Op>
inline States<Walk, Op> accumulate(Op op, Memory m, constant Params& p, Task task) {
  const States<Walk, Op> own = Walk::Config::resumes
                                   ? resume<Walk>(op, m, p, task)
                                   : fold_tiles<Walk>(op, m, p, task, task.end_tile);
  return Walk::combine(op, own, m, task.tid);
}

}  // namespace jmo
