// The kernel for the gradient of attention's queries.
#pragma once

#include "kernels/attention/backward.h"
#include "kernels/attention/queries.h"

namespace jmo {

// Besides the gradient, this kernel writes `query_sums`, which the other gradient kernels then
// read.
template <typename C>
struct QueryGradient {
  using T = Tiling<C>;
  static_assert(T::holds(1, 2), "the planner must count every sum");
  using Scores = typename T::Scores;

  QueryTile<C, 2> tile;
  typename T::template Share<C::group> queries;
  typename T::template Share<C::group> cotangents;
  Normalizer normalizers[Scores::rows];
  typename T::Vectors sums;

  static inline void run(Inputs inputs, Gradients gradients, constant AttentionParams& params,
                         Worker worker) {
    QueryGradient state = {QueryTile<C, 2>::of(inputs, params, worker)};
    state.start(gradients);
    resume<C>(state, inputs, params, worker);
    state.tile.walk.run(state);
    if (suspend<C>(state, inputs, params, worker)) return;
    state.finish(gradients, params);
  }

  // Loads two adjacent elements that the lane holds of one of its rows.
  inline Array<float, 2> pair(const device uchar* array, int row, int column) const {
    return tile.own(array).pair(tile.row(row) - tile.first_row,
                                lane_column(tile.worker.lane) + column_offset(column));
  }

  inline void start(Gradients gradients) {
    const Worker worker = tile.worker;
    queries.fetch(tile.own(tile.inputs.query), worker.shared, worker);
    cotangents.fetch(tile.own(gradients.cotangent), worker.shared + T::Own::bytes, worker);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      const bool live = tile.queries.live.has(tile.row(i));
      const float row_max = live ? gradients.statistics[2 * tile.index(i)] : 0.0f;
      const float total = live ? gradients.statistics[2 * tile.index(i) + 1] : 0.0f;
      float mean = 0;
#pragma unroll
      for (int j = 0; j < T::Vectors::columns; j += 2) {
        const Array<float, 2> a = pair(gradients.output, i, j), b = pair(gradients.cotangent, i, j);
        mean = metal::fma(a.at[0], b.at[0], metal::fma(a.at[1], b.at[1], mean));
      }
      mean = combine_row<Plus<F32>>(mean);
      if (total != 0 && tile.scoring.shape->has_residual_cotangent != 0) {
        mean -= gradients.residual_cotangent[tile.index(i)];
      }
      normalizers[i] = Normalizer::of(row_max, total, mean);
    }
  }

  inline void fetch(Step step, int stage) const { tile.fetch(step, stage); }
  inline void ready(int) const {}

  inline void take(Step step, int stage) {
    const uint lane = tile.worker.lane;
    const Pairs pairs = tile.pairs(step, stage);
    if (!tile.scoring.has_any(pairs)) return;
    Scores scores = tile.scoring.from_products(queries.dot(tile.passing(step, stage, 0), lane),
                                               pairs, tile.worker);
    Scores products = cotangents.dot(tile.passing(step, stage, 1), lane);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
#pragma unroll
      for (int j = 0; j < Scores::columns; ++j) {
        scores(i, j) =
            normalizers[i].score_gradient(normalizers[i].weight(scores(i, j)), products(i, j));
      }
    }
    T::add_weighted(sums, scores, tile.passing(step, stage, 0), lane);
  }

  template <typename Carrier>
  inline void carry(Carrier carrier) {
    carrier.carry_grid(sums);
  }

  inline void finish(Gradients gradients, constant AttentionParams& params) {
    if (C::split) {
      gradients.query = partials(tile.inputs, params, tile.walk.part);
      gradients.query_sums = reinterpret_cast<device float*>(gradients.query) + params.first_size;
    }
    const int column = lane_column(tile.worker.lane);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      float of_scale = 0;
#pragma unroll
      for (int j = 0; j < T::Vectors::columns; j += 2) {
        const Array<float, 2> query = pair(tile.inputs.query, i, j);
        of_scale =
            metal::fma(query.at[0], sums(i, j), metal::fma(query.at[1], sums(i, j + 1), of_scale));
      }
      of_scale = combine_row<Plus<F32>>(of_scale);
      if (!tile.exists(i)) continue;
      const bool live = tile.queries.live.has(tile.row(i));
      T::template store<Saved<C, typename C::Element>>(gradients.query,
                                                       tile.queries.offset(tile.row(i)), column,
                                                       sums, i, tile.scoring.scale, live);
      if (column != 0) continue;
      gradients.query_sums[2 * tile.index(i)] = tile.walk.part == 0 ? normalizers[i].mean : 0.0f;
      gradients.query_sums[2 * tile.index(i) + 1] = live ? of_scale : 0.0f;
    }
  }
};

}  // namespace jmo
