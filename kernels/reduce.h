// The kernel that gives one result for each row or column.

namespace jmo {

template <typename Walk, typename V, int N>
inline void write_results(Memory m, constant Params&, Task task, Array<V, N> values) {
  store_pack(m.output, task.line * N, encode(values, typename Walk::Config::Output()));
}

// A line's several values, which need not fill a pack.
template <int Count>
inline void write_values(Memory m, ulong line, Array<float, Count> values) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    store_pack(m.output, line * Count + i, encode(Array<float, 1>{{values.at[i]}}, F32()));
  }
}

template <typename Walk, int Count, int N>
inline void write_results(Memory m, constant Params&, Task task,
                          Array<Array<float, Count>, N> lines) {
#pragma unroll
  for (int r = 0; r < N; ++r) write_values(m, task.line * N + r, lines.at[r]);
}

template <typename Walk, typename V, typename Ordinal, int N>
inline void write_results(Memory m, constant Params& p, Task task,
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
  if (C::yields_best_values) write_results<Walk>(m, p, task, values);
  store_pack(m.index, task.line * N, encode(positions, typename C::Index()));
}

template <typename T>
struct Tag {};

// An operator that needs more than Scalars has an overload.
template <typename Op>
inline Op operator_for(Memory, Task task, Tag<Op>) {
  return {task.scalars};
}

template <typename Walk, typename Op>
struct Reduce {
  static void run(Memory m, constant Params& p, ulong group, uint tid) {
    const Task task = assign<Walk>(m, p, group, tid);
    const Op op = operator_for(m, task, Tag<Op>());
    const States<Walk, Op> states = accumulate<Walk>(op, m, p, task);
    if (Walk::Config::suspends) {
      suspend<Walk, Op>(m, p, task, states);
    } else if (task.exists && task.lane == 0) {
      Results<Walk, Op> results;
#pragma unroll
      for (int r = 0; r < Walk::results; ++r) results.at[r] = op.finish(states.at[r]);
      write_results<Walk>(m, p, task, results);
    }
  }
};

}  // namespace jmo
