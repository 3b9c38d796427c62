// The kernels for softmax and its derivatives. Each reduces a line, and then uses the result to
// write an output for every element of that line.
#pragma once

#include "kernels/lines/stream.h"

namespace jmo {

// The operands that softmax and its tangents take besides those in Memory.
struct SoftmaxOperands {
  const device float* scale;
  const device int* lengths;
  device uchar* output;
};

template <typename Walk>
inline Task assign_visible(SoftmaxOperands o, constant Params& p, ulong group, uint tid) {
  Task task = assign<Walk>(p, group, tid);
  if (Walk::Config::limited && task.exists) {
    task.visible =
        smaller(ulong(larger(o.lengths[task.start.line[1]], 0)), ulong(p.inner_dim.size));
  }
  return task;
}

template <typename C>
inline float scale_of(SoftmaxOperands o, Task task) {
  return C::scaled && task.exists ? o.scale[task.start.line[0]] : 1.0f;
}

template <typename Walk, typename Op>
inline Results<Walk, Op> finish_each(Op op, States<Walk, Op> totals, States<Walk, Op> own) {
  Results<Walk, Op> results;
#pragma unroll
  for (int r = 0; r < Walk::results; ++r) results.at[r] = op.finish(totals.at[r], own.at[r]);
  return results;
}

template <typename Walk, typename Op, typename C>
inline Packs<C> apply_tile(Op op, Results<Walk, Op> results, Tile<C> tile) {
  Array<Run<Walk, typename Op::Value>, Walk::results> runs;
#pragma unroll
  for (int r = 0; r < Walk::results; ++r) runs.at[r] = lift_run<Walk>(op, tile, r);
  Packs<C> packs;
#pragma unroll
  for (int k = 0; k < C::depth; ++k) {
    Array<float, C::width> values;
#pragma unroll
    for (int j = 0; j < C::width; ++j) {
      const int e = k * C::width + j;
      const int r = e % Walk::results;
      const typename Op::Value lifted = runs.at[r].values.at[e / Walk::results];
      const float value = op.apply(results.at[r], lifted, tile.element(e));
      values.at[j] = (C::masked || C::limited) && !tile.has(e) ? op.dead() : value;
    }
    packs.at[k] = encode(values, typename C::Input());
  }
  return packs;
}

// Two adjacent ragged rows share the pack where they meet, and writing that pack element by element
// costs more than all the rest of a short row. So if both rows are in one SIMD group, the earlier
// row takes the first elements of the later one, and writes the pack whole. Every lane must call
// this function.
template <typename C>
inline void join_rows(constant Params& p, Task task, thread Footprint<C>& at,
                      thread Packs<C>& packs) {
  using P = PackOf<C>;
  const uint leader = task.tid % 32 - task.lane;
  const uint next = leader + C::lanes;
  const bool joins_next = next < 32 && task.line + 1 < p.lines;
  const int tail = int((task.start.input + p.inner_dim.size) % C::width);
  if (leader > 0 && !(at.inside & 1)) at.inside &= ~low_bits(C::width);

  P head;
  P tail_mask;
#pragma unroll
  for (int w = 0; w < C::width / P::per_word; ++w) {
    head.words[w] = metal::simd_shuffle(uint(packs.at[0].words[w]), ushort(next % 32));
    const int elements = up_to(tail - w * P::per_word, P::per_word);
    tail_mask.words[w] = low_bits(elements * 32 / P::per_word);
  }
#pragma unroll
  for (int k = 0; k < C::depth; ++k) {
    if (!joins_next || !tail || pack_bits<C>(at.inside, k) != low_bits(tail)) continue;
#pragma unroll
    for (int w = 0; w < C::width / P::per_word; ++w) {
      packs.at[k].words[w] =
          (packs.at[k].words[w] & tail_mask.words[w]) | (head.words[w] & ~tail_mask.words[w]);
    }
    at.inside |= low_bits(C::width) << (k * C::width);
  }
}

template <typename Walk, typename Op, typename C>
inline void rewrite_tile(Op op, Results<Walk, Op> results, Memory m, device uchar* output,
                         constant Params& p, Task task, ulong t, Footprint<C> at) {
  const Tile<C> tile = is_stashed<C>(p, t) ? unstash<C>(m, p, task, t, at) : load_tile<C>(m, p, at);
  store_packs<C>(output, at, apply_tile<Walk>(op, results, tile));
}

// The second pass, over the tiles before `end`. It runs backwards, because the latest tiles are
// likely to be in the cache still, and the earliest are in the stash. Every lane must call this
// function.
template <typename Walk, typename Op>
inline void rewrite_tiles(Op op, Results<Walk, Op> results, Memory m, device uchar* output,
                          constant Params& p, Task task, ulong end) {
  using C = typename Walk::Config;
#pragma unroll 1
  for (ulong t = end; t-- > task.first_tile;) {
    const Footprint<C> at = Walk::footprint(p, task, t);
    if (is_interior<C>(at)) {
      rewrite_tile<Walk>(op, results, m, output, p, task, t, as_interior<C>(at));
    } else if (at.inside) {
      rewrite_tile<Walk>(op, results, m, output, p, task, t, at);
    }
  }
}

// The kernel in which a team takes a whole line. The last tile stays in registers between the two
// passes. With C::resident it is the only tile, so the line is read just once.
template <typename Walk, typename Op>
struct Whole {
  static inline void run(Memory m, SoftmaxOperands o, constant Params& p, ulong group, uint tid) {
    using C = typename Walk::Config;
    const Task task = assign_visible<Walk>(o, p, group, tid);
    const Op op = {scale_of<typename Walk::Config>(o, task)};
    const ulong last = C::resident ? 0 : task.end_tile - 1;

    const States<Walk, Op> earlier = fold_tiles<Walk>(op, m, p, task, last);
    Footprint<C> at = Walk::footprint(p, task, last);
    const Tile<C> tile = load_tile<C>(m, p, at);
    const States<Walk, Op> own = fold_tile<Walk>(op, earlier, tile);
    const Results<Walk, Op> results = finish_each<Walk>(op, Walk::combine(op, own, m, tid), own);

    Packs<C> packs = apply_tile<Walk>(op, results, tile);
    if (C::resident && C::ragged && !C::nested && C::lanes < 32) join_rows<C>(p, task, at, packs);
    store_packs<C>(o.output, at, packs);
    rewrite_tiles<Walk>(op, results, m, o.output, p, task, last);
  }
};

// The kernel in which a team takes one part of a line. Each of the two passes is a launch.
template <typename Walk, typename Op>
struct Split {
  static inline void run(Memory m, SoftmaxOperands o, constant Params& p, ulong group, uint tid) {
    const Task task = assign_visible<Walk>(o, p, group, tid);
    const Op op = {scale_of<typename Walk::Config>(o, task)};
    const States<Walk, Op> states = accumulate<Walk>(op, m, p, task);
    if (Walk::Config::suspends) {
      suspend<Walk, Op>(m, p, task, states);
    } else {
      rewrite_tiles<Walk>(op, finish_each<Walk>(op, states, states), m, o.output, p, task,
                          task.end_tile);
    }
  }
};

}  // namespace jmo
