// The kernel that reduces each row or column to one result.
#pragma once

#include "kernels/lines/stream.h"
#include "kernels/reduce/operators.h"

namespace jmo {

struct Outputs {
  device uchar* values;
  device uchar* positions;
};

template <typename Walk, typename V, int N>
inline void write_results(Outputs out, constant Params&, Task task, Array<V, N> values) {
  store_pack(out.values, task.line * N, encode(values, typename Walk::Config::Output()));
}

// Writes a line's several values one at a time, because they need not fill a pack.
template <int Count>
inline void write_values(Outputs out, ulong line, Array<float, Count> values) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    store_pack(out.values, line * Count + i, encode(Array<float, 1>{{values.at[i]}}, F32()));
  }
}

template <typename Walk, int Count, int N>
inline void write_results(Outputs out, constant Params&, Task task,
                          Array<Array<float, Count>, N> lines) {
#pragma unroll
  for (int r = 0; r < N; ++r) write_values(out, task.line * N + r, lines.at[r]);
}

template <typename Walk, typename V, typename Ordinal, int N>
inline void write_results(Outputs out, constant Params& p, Task task,
                          Array<Best<V, Ordinal>, N> best) {
  using C = typename Walk::Config;
  using Position = typename C::Index::Value;
  Array<V, N> values;
  Array<Position, N> positions;
#pragma unroll
  for (int r = 0; r < N; ++r) {
    values.at[r] = best.at[r].value;
    positions.at[r] =
        best.at[r].found() ? Position(Walk::position(p, task, best.at[r].ordinal)) : Position(-1);
  }
  if (C::valued) write_results<Walk>(out, p, task, values);
  store_pack(out.positions, task.line * N, encode(positions, typename C::Index()));
}

// Reduces the team's line, or its part of one. Every thread must call this function.
template <typename Walk, typename Op>
inline void reduce(Op op, Memory m, Outputs out, constant Params& p, Task task) {
  const States<Walk, Op> states = accumulate<Walk>(op, m, p, task);
  if (Walk::Config::suspends) {
    suspend<Walk, Op>(m, p, task, states);
  } else if (task.exists && task.lane == 0) {
    Results<Walk, Op> results;
#pragma unroll
    for (int r = 0; r < Walk::results; ++r) results.at[r] = op.finish(states.at[r]);
    write_results<Walk>(out, p, task, results);
  }
}

template <typename Op>
inline Op with_attributes(Op op, constant Params&) {
  return op;
}

template <typename C>
inline Var<C> with_attributes(Var<C>, constant Params& p) {
  return {p.correction};
}

template <typename Walk, typename Op>
struct Reduce {
  static inline void run(Memory m, Outputs out, constant Params& p, ulong group, uint tid) {
    reduce<Walk>(with_attributes(Op(), p), m, out, p, assign<Walk>(p, group, tid));
  }
};

}  // namespace jmo
