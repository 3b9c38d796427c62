// The kernel for the gradients of attention's keys and values.
#pragma once

#include "kernels/attention/backward.h"
#include "kernels/attention/scores.h"
#include "kernels/attention/walk.h"

namespace jmo {

// A threadgroup owns a tile of keys and values, and the queries and their cotangents pass it. Here
// a unit is a slice of one key head, because the registers cannot hold both gradients for the whole
// of a wide head.
template <typename C>
struct KeyGradient {
  using T = Tiling<C>;
  static_assert(T::holds(2, 2), "the planner must count every sum");
  using Scores = typename T::Scores;
  using Score = Scoring<C, 1, true>;
  using View = typename Choose<(C::stages > 0), StagedView<C>, DirectView<C, 1>>::Type;
  static constant constexpr int slices = C::padded_size / C::slice;
  static constant constexpr int stage_bytes =
      2 * T::Passing::bytes + Score::bias_bytes + C::columns * sizeof(Normalizer);
  static_assert(2 * T::Own::bytes + (C::stages == 2 ? 2 : 1) * stage_bytes <= C::shared_bytes,
                "the planner must allow for every tile");

  Inputs inputs;
  Gradients gradients;
  Worker worker;
  ulong entry;
  int first_key;  // The SIMD group's share of the tile starts at this key.
  int first_column;
  Score scoring;
  Heads<C, 1> heads;
  Walk<C, true> walk;
  typename T::template Share<1> keys;
  typename T::template Share<1> values;
  typename T::Vectors key_sums;
  typename T::Vectors value_sums;

  static inline void run(Inputs inputs, Gradients gradients, constant AttentionParams& params,
                         Worker worker) {
    KeyGradient state = {inputs, gradients, worker};
    state.start(params);
    resume<C>(state, inputs, params, worker);
    state.walk.run(state);
    if (suspend<C>(state, inputs, params, worker)) return;
    state.finish(params);
  }

  inline void start(constant AttentionParams& params) {
    constant AttentionShape& shape = params.shape;
    const Place place = place_of(worker.group, params, C::split);
    const int head = int(place.unit / slices % ulong(shape.key_heads)),
              first = place.tile * T::rows;
    entry = place.unit / slices / ulong(shape.key_heads);
    first_key = first + int(worker.simdgroup) * T::share;
    first_column = int(place.unit % slices) * C::slice;
    scoring = Score::of(inputs, params, entry);
    const Range own = scoring.band.keys.within({first, first + T::rows});
    heads = Heads<C, 1>::at(entry, shape.keys, shape.key_heads, head, own);
    walk = {Summary<C>::of(inputs, params, entry),
            head * C::group,
            own,
            scoring.band.queries_of(own),
            place.part,
            C::split ? int(params.parts) : 1,
            Chunk<C>::of(params)};
    keys.fetch({inputs.key, heads, first, 0}, worker.shared, worker);
    values.fetch({inputs.value, heads, first, 0}, worker.shared + T::Own::bytes, worker);
  }

  // Returns the passing queries if `which` is 0, and their cotangents if it is 1.
  inline DirectView<C, 1> source(Step step, int which) const {
    constant AttentionShape& shape = *scoring.shape;
    return {which == 0 ? inputs.query : gradients.cotangent,
            Heads<C, 1>::at(entry, shape.queries, shape.heads, step.head, walk.passing), step.first,
            0};
  }

  // A stage holds the queries, the cotangents, the biases and the normalizers, in that order.
  inline threadgroup uchar* memory(int stage, int which) const {
    return worker.shared + 2 * T::Own::bytes + stage * stage_bytes + which * T::Passing::bytes;
  }

  inline View passing(Step step, int stage, int which) const {
    return T::Passing::view(source(step, which), memory(stage, which));
  }

  inline void fetch(Step step, int stage) const {
    T::Passing::fetch(source(step, 0), memory(stage, 0), worker);
    T::Passing::fetch(source(step, 1), memory(stage, 1), worker);
    scoring.fetch_biases(memory(stage, 2), step.head, step.first,
                         first_key - int(worker.simdgroup) * T::share, worker);
    constant AttentionShape& shape = *scoring.shape;
    const ulong head = entry * ulong(shape.heads) + ulong(step.head);
#pragma unroll 1
    for (int i = worker.number(); i < C::columns; i += 32 * C::simdgroups) {
      const ulong index = 2 * (head * ulong(shape.queries) + ulong(step.first + i));
      const device float* from[] = {gradients.statistics + index, gradients.statistics + index + 1,
                                    gradients.query_sums + index};
#pragma unroll
      for (int field = 0; field < 3; ++field) {
        start_copy<float>(
            memory(stage, 2) + Score::bias_bytes + i * int(sizeof(Normalizer)) + 4 * field,
            reinterpret_cast<const device uchar*>(from[field]), step.first + i < walk.passing.end);
      }
    }
  }

  inline threadgroup Normalizer* normalizers(int stage) const {
    return reinterpret_cast<threadgroup Normalizer*>(memory(stage, 2) + Score::bias_bytes);
  }

  // Finishes the normalizers that fetch() copied, which hold the total in place of the shift. A
  // thread can read its own copies before the barrier. They were copied as floats, so no compiler
  // may assume that they do not alias these fields.
  inline void ready(int stage) const {
#pragma unroll 1
    for (int i = worker.number(); i < C::columns; i += 32 * C::simdgroups) {
      threadgroup Normalizer& raw = normalizers(stage)[i];
      raw = Normalizer::of(raw.row_max, raw.shift, raw.mean);
    }
  }

  inline void take(Step step, int stage) {
    const Pairs pairs = {step.head,
                         {step.first, step.first + C::columns},
                         {first_key, first_key + T::share},
                         step.mask_effect,
                         memory(stage, 2)};
    if (!scoring.has_any(pairs)) return;
    const View queries = passing(step, stage, 0), cotangents = passing(step, stage, 1);
    Scores weights = scoring.from_products(keys.dot(queries, worker.lane), pairs, worker);
    Scores score_gradients = values.dot(cotangents, worker.lane);
#pragma unroll
    for (int j = 0; j < Scores::columns; ++j) {
      const Normalizer normalizer = normalizers(stage)[lane_column(worker.lane) + column_offset(j)];
#pragma unroll
      for (int i = 0; i < Scores::rows; ++i) {
        weights(i, j) = normalizer.weight(weights(i, j));
        score_gradients(i, j) = normalizer.score_gradient(weights(i, j), score_gradients(i, j));
      }
    }
    T::add_weighted(value_sums, weights, cotangents.from(0, first_column), worker.lane);
    T::add_weighted(key_sums, score_gradients, queries.from(0, first_column), worker.lane);
  }

  template <typename Carrier>
  inline void carry(Carrier carrier) {
    carrier.carry_grid(key_sums);
    carrier.carry_grid(value_sums);
  }

  inline void finish(constant AttentionParams& params) {
    using Result = Saved<C, typename C::Element>;
    if (C::split) {
      gradients.key = partials(inputs, params, walk.part);
      gradients.value = gradients.key + 4 * params.first_size;
    }
    const int column = first_column + lane_column(worker.lane);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      const int key = first_key + lane_row(worker.lane) + row_offset(i);
      if (key >= params.shape.keys) continue;
      const ulong offset = heads.offset(key);
      const bool live = heads.live.has(key);
      T::template store<Result>(gradients.key, offset, column, key_sums, i, scoring.scale, live);
      T::template store<Result>(gradients.value, offset, column, value_sums, i, 1.0f, live);
    }
  }
};

}  // namespace jmo
