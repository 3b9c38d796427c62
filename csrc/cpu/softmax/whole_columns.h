// Softmax of columns that stay in cache, in the same three passes as whole_rows.h.
#pragma once

#include "csrc/cpu/softmax/operators.h"
#include "csrc/cpu/simd/sweeps.h"

namespace jmo::cpu::JMO_ISA {

// The exponentials of as many steps as fit wait in the scratch. The others are computed again, to
// the same bits.
template <class F>
[[gnu::flatten]] void softmax_whole_columns(const Tile& shared, const Workspace& workspace) {
  using T = typename F::Lane;
  using V = Vec<T>;
  const Tile tile = shared;
  const size_t vectors = (tile.lines + kLanes<T> - 1) / kLanes<T>;
  const size_t kept = workspace.scratch_bytes / sizeof(V) / vectors / kBatch * kBatch;
  V* const stash = static_cast<V*>(workspace.scratch);
  auto* const states = static_cast<StateOf<Normalizer<T>>*>(workspace.states);
  start_scaled<Normalizer<T>, false>(states, vectors, workspace.scales);

  for_each_column_batch<F>(tile, [&](const auto& batch, size_t v, size_t) {
    states[v].seen.max = larger(largest_logit(batch, states[v].scale), states[v].seen.max);
  });

  const auto exponential = [&](size_t v) {
    return [scale = states[v].scale, max = states[v].seen.max](const auto& batch, int i) {
      return batch.if_live(i, scale.exp(batch.input(i) * scale.power - max), 0);
    };
  };
  for_each_column_batch<F>(tile, [&](const auto& batch, size_t v, size_t step) {
    // This pass leaves memory idle, so it fetches the output and the next tile, if they are dense.
    if (tile.stride == tile.lines) {
      const size_t in_order = (kBatch - 1) * v * kLanes<T>;
      batch.prefetch_batch(tile.output, in_order);
      batch.prefetch_batch(tile.input, tile.steps * tile.stride + in_order);
    }
    V overflow;
    V* const target = step < kept ? stash + step * vectors + v : &overflow;
    const size_t pitch = step < kept ? vectors : 0;
    const auto term = exponential(v);
    const V sum = batch.reduce(kPlus, [&](int i) { return target[i * pitch] = term(batch, i); });
    states[v].seen.sum = states[v].seen.sum.plus(sum);
  });

  const auto inverse_sum = [&](size_t v) -> V& { return states[v].seen.sum.rounded; };
  for (size_t v = 0; v < vectors; ++v) inverse_sum(v) = 1 / states[v].seen.sum.value();

  for (size_t step = 0; step < tile.steps; ++step) {
    const auto normalize = [&](const auto& batch, size_t v) {
      const V value = step < kept ? stash[step * vectors + v] : exponential(v)(batch, 0);
      batch.prefetch_vector(tile.output, 4 * tile.stride);
      batch.write(0, batch.if_live(0, value * inverse_sum(v), 0));
    };
    size_t v = 0;
    for (; v < tile.lines / kLanes<T>; ++v) normalize(FullBatch<F>(tile, v * kLanes<T>, step), v);
    if (v < vectors) normalize(EdgeBatch<F>(tile, v * kLanes<T>, step, step + 1), v);
  }
}

}  // namespace jmo::cpu::JMO_ISA
