// Cuts a walk that would keep the GPU busy for too long into chunks, with one launch for each.
// Between two chunks a thread's sums wait in the workspace, so the cuts change no bit of the
// result. The planner sets C::chunked if there is more than one chunk.
#pragma once

#include "kernels/attention/entry.h"

namespace jmo {

// The steps of a threadgroup's walk that this launch takes. Steps that a mask skips count too.
template <typename C>
struct Chunk {
  ulong first;
  ulong end;

  // The last chunk takes all the steps that are left.
  static inline Chunk of(constant AttentionParams& params) {
    if (!C::chunked) return {};
    const ulong first = params.chunk * params.chunk_steps;
    return {first, params.chunk + 1 == params.chunks ? ~ulong(0) : first + params.chunk_steps};
  }

  inline bool ends_before(ulong step) const { return C::chunked && step >= end; }
};

// Saves a thread's floats to the workspace, or loads them, in the order in which they are passed to
// it. The planner allows each thread C::carried floats. Adjacent threads use adjacent words.
template <typename C, bool Saves>
struct Carrier {
  static constant constexpr int threads = 32 * C::simdgroups;

  device float* next;

  static inline Carrier of(Inputs inputs, constant AttentionParams& params, Worker worker) {
    device float* all = reinterpret_cast<device float*>(inputs.workspace + params.carried);
    return {all + (worker.group - params.first_group) * (C::carried * threads) + worker.number()};
  }

  inline void carry(thread float& x) {
    if (Saves) {
      *next = x;
    } else {
      x = *next;
    }
    next += threads;
  }

  template <typename G>
  inline void carry_grid(thread G& grid) {
#pragma unroll
    for (int e = 0; e < G::rows * G::columns; ++e) carry(grid(e / G::columns, e % G::columns));
  }
};

// Loads what the previous chunk saved. The state's function `carry` must pass the Carrier
// everything that a step changes.
template <typename C, typename State>
inline void resume(thread State& state, Inputs inputs, constant AttentionParams& params,
                   Worker worker) {
  if (C::chunked && params.chunk > 0) state.carry(Carrier<C, false>::of(inputs, params, worker));
}

// If another chunk follows, saves the state and returns true.
template <typename C, typename State>
inline bool suspend(thread State& state, Inputs inputs, constant AttentionParams& params,
                    Worker worker) {
  if (!C::chunked || params.chunk + 1 == params.chunks) return false;
  state.carry(Carrier<C, true>::of(inputs, params, worker));
  return true;
}

}  // namespace jmo
