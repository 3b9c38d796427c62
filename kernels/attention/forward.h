// The forward pass of attention. It goes over the keys once, and keeps its sums relative to each
// query's running max score.
#pragma once

#include "kernels/attention/queries.h"
#include "kernels/lib/exponentials.h"

namespace jmo {

struct Outputs {
  device uchar* output;
  device float* statistics;
};

// This max ignores NaN. A NaN score still reaches the total, through its exponential.
struct MaxIgnoringNan {
  static inline float combine(float a, float b) { return metal::fmax(a, b); }
};

// Multiplies a total by 2^headroom, which its weights were divided by (see params.h).
inline float without_headroom(float total, constant AttentionShape& shape) {
  return total * float(1 << shape.headroom);
}

// Each part of a split saves sums that are shaped like the output, and its statistics after them.
inline device float* saved_statistics(device uchar* saved, constant AttentionParams& params) {
  return reinterpret_cast<device float*>(saved) + params.first_size;
}

template <typename C>
struct Attend {
  using T = Tiling<C>;
  using TV = Tiling<typename C::Values>;
  static_assert(holds<C>(0, 1, 1), "the planner must count every sum");
  using Scores = typename T::Scores;
  using Own = QueryTile<C, T::Own::bytes>;

  Own tile;
  typename T::template Share<C::group> queries;
  // If this is false, the scale is folded into `rate`, where it costs nothing.
  bool scales_early;
  float rate;
  typename TV::Vectors sums;
  float row_maxima[Scores::rows];
  // These totals cover only the lane's own columns.
  float totals[Scores::rows];
  float sinks[Scores::rows];

  static inline void run(Inputs inputs, Outputs outputs, constant AttentionParams& params,
                         Worker worker) {
    Attend state = {Own::of(inputs, params, worker)};
    state.start();
    resume<C>(state, inputs, params, worker);
    state.tile.walk.run(state);
    if (suspend<C>(state, inputs, params, worker)) return;
    state.finish(outputs, params);
  }

  inline void start() {
    const float scale = tile.scoring.scale;
    scales_early = C::biased || C::has_score_function || !(scale > 1e-30f && scale < 1e30f);
    rate = scales_early ? kLog2E : scale * kLog2E;
    queries.fetch(tile.own_queries(), tile.worker.shared, tile.worker);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) row_maxima[i] = -INFINITY;
    if (C::has_sinks) load_sinks(*tile.scoring.shape);
  }

  // Finding a sink takes more registers than holding it, so this runs before the sums need theirs.
  inline void load_sinks(constant AttentionShape& shape) {
    const device float* of_entry = tile.inputs.sinks + start_in(shape, tile.entry, shape.sinks);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      const uint head = uint(tile.walk.first_head) + uint(tile.row(i)) % C::group;
      sinks[i] = of_entry[head * shape.sinks.head];
    }
  }

  inline void fetch(Step step, int stage) const { tile.fetch(step, stage); }
  inline void ready(int) const {}

  inline void take(Step step, int stage) {
    const uint lane = tile.worker.lane;
    const Pairs pairs = tile.pairs(step, stage);
    if (!tile.scoring.has_any(pairs)) return;
    Scores scores = queries.dot(tile.passing_keys(step, stage), lane);
    const Kept<C> kept = tile.scoring.dropout.draw(pairs, lane);
    T::Products::wait(scores);
    if (scales_early) tile.scoring.scale_and_shift(scores, pairs, tile.worker);
    tile.scoring.hide_and_modify(scores, pairs, lane);
    const float headroom = float(tile.scoring.shape->headroom);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      float row_max = row_maxima[i];
#pragma unroll
      for (int j = 0; j < Scores::columns; ++j)
        row_max = MaxIgnoringNan::combine(row_max, scores(i, j));
      row_max = combine_row<MaxIgnoringNan>(row_max);
      const float base = finite_floor(row_max), shrink = shifted_exp(row_maxima[i], base, rate);
      row_maxima[i] = row_max;
      totals[i] *= shrink;
#pragma unroll
      for (int j = 0; j < TV::Vectors::columns; ++j) sums(i, j) *= shrink;
#pragma unroll
      for (int j = 0; j < Scores::columns; ++j) {
        scores(i, j) = metal::precise::exp2(metal::fma(scores(i, j) - base, rate, -headroom));
        totals[i] += scores(i, j);
        scores(i, j) = kept.has(i, j) ? scores(i, j) : 0.0f;
      }
    }
    TV::Products::add_weighted(sums, scores, tile.passing_values(step, stage), lane);
    TV::Products::wait(sums);
  }

  // The planner allows room to carry the scores, which need not be carried. The maxima and totals
  // take fewer words than that.
  template <typename Carrier>
  inline void carry(Carrier carrier) {
    carrier.carry_grid(sums);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      carrier.carry(row_maxima[i]);
      carrier.carry(totals[i]);
    }
  }

  inline void finish(Outputs outputs, constant AttentionParams& params) {
    if (C::split) {
      outputs.output = partials(tile.inputs, params, tile.walk.part);
      outputs.statistics = saved_statistics(outputs.output, params);
    }
    const int column = lane_column(tile.worker.lane);
    // All the shuffles come first, because the lanes diverge at the stores.
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) totals[i] = combine_row<Plus<F32>>(totals[i]);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      if (!tile.exists(i)) continue;
      Exponentials row = {scales_early ? row_maxima[i] : row_maxima[i] * tile.scoring.scale,
                          totals[i]};
      float factor = tile.scoring.dropout.factor;
      if (C::has_sinks && tile.walk.part == 0) factor *= add_sink(row, sinks[i], params.shape);
      TV::template store<Saved<C, typename C::Element>>(
          outputs.output, tile.outputs.offset(tile.row(i)), column, sums, i,
          C::split ? factor : factor / row.sum, totals[i] != 0);
      if (column != 0) continue;
      device float* statistics = outputs.statistics + 2 * tile.index(i);
      statistics[0] = row.max;
      statistics[1] = C::split ? row.sum : without_headroom(row.sum, params.shape);
    }
  }

  // Adds a sink to its row, and returns the factor that rescales the row's sums.
  static inline float add_sink(thread Exponentials& row, float sink,
                               constant AttentionShape& shape) {
    const float top = MaxIgnoringNan::combine(row.max, sink), base = finite_floor(top);
    const float shrink = shifted_exp(row.max, base, kLog2E);
    row = {top, metal::fma(row.sum, shrink,
                           shifted_exp(sink, base, kLog2E) / without_headroom(1, shape))};
    return shrink;
  }
};

// The kernel that merges the parts of a split, in a fixed order. A team of lanes takes each pack of
// the output.
template <typename C>
struct Merge {
  static inline void run(Inputs inputs, Outputs outputs, constant AttentionParams& params,
                         Worker worker) {
    constant AttentionShape& shape = params.shape;
    const ulong number = worker.group * (32 * C::simdgroups) + ulong(worker.number());
    const bool exists = number / C::team < params.units;
    const ulong offset = exists ? number / C::team * C::width : 0, vector = offset / C::head_size;
    const ulong heads = ulong(shape.heads), queries = ulong(shape.queries);
    const ulong position = vector / heads;
    const ulong index =
        (position / queries * heads + vector % heads) * queries + position % queries;
    const int member = int(worker.lane % C::team);

    float row_max = -INFINITY;
    for (int part = member; part < params.parts; part += C::team) {
      const device float* statistics = saved_statistics(partials(inputs, params, part), params);
      row_max = MaxIgnoringNan::combine(row_max, statistics[2 * index]);
    }
    row_max = combine_lanes<1, C::team, MaxIgnoringNan>(row_max);

    float total = 0;
    Array<float, C::width> sums = {};
    for (int part = member; part < params.parts; part += C::team) {
      device uchar* saved = partials(inputs, params, part);
      const device float* statistics = saved_statistics(saved, params) + 2 * index;
      const float weight = shifted_exp(statistics[0], finite_floor(row_max), kLog2E);
      const Pack<F32, C::width> pack = load_pack<F32, C::width>(saved, offset);
      total += weight * statistics[1];
#pragma unroll
      for (int e = 0; e < C::width; ++e) sums.at[e] += weight * F32::decode(pack.get(e));
    }
    total = combine_lanes<1, C::team, Plus<F32>>(total);
#pragma unroll
    for (int e = 0; e < C::width; ++e) {
      const float sum = combine_lanes<1, C::team, Plus<F32>>(sums.at[e]);
      sums.at[e] = total != 0 ? sum / total : 0.0f;
    }

    if (!exists || member != 0) return;
    store_pack(outputs.output, offset, encode(sums, typename C::Element()));
    if (offset % C::head_size != 0) return;
    outputs.statistics[2 * index] = row_max;
    outputs.statistics[2 * index + 1] = without_headroom(total, shape);
  }
};

}  // namespace jmo
