// The kernel for the gradients of attention's keys and values.
#pragma once

#include "kernels/attention/backward.h"
#include "kernels/attention/walk.h"

namespace jmo {

// A threadgroup owns a tile of keys and values, and the queries and their cotangents pass it. Here
// a unit is a slice of one key head, because the registers cannot hold both gradients for the whole
// of a wide head.
template <typename C>
struct KeyGradient {
  using V = typename C::Values;
  using T = Tiling<C>;
  using TV = Tiling<V>;
  static_assert(holds<C>(1, 1, 2), "the planner must count every sum");
  using Scores = typename T::Scores;
  using Score = Scoring<C, 1, true>;
  static constant constexpr int slices = C::padded_size / C::slice;
  static constant constexpr int own_bytes = T::Own::bytes + TV::Own::bytes;
  static_assert(T::Passing::bytes + TV::Passing::bytes + Score::staged_bytes +
                            C::columns * sizeof(Normalizer) <=
                        C::stage_bytes &&
                    own_bytes + (C::stages == 2 ? 2 : 1) * C::stage_bytes <= C::shared_bytes,
                "the planner must allow for every tile");

  // The normalizers of a lane's columns. A stage holds all the maxima, then the shifts, and then
  // the means, so one load serves two columns.
  struct PassingNormalizers {
    const threadgroup float* first;

    inline float field(int number, int j) const {
      const Pack<F32, 2> pair = *reinterpret_cast<const threadgroup Pack<F32, 2>*>(
          first + number * C::columns + column_offset(j / 2 * 2));
      return F32::decode(pair.get(j % 2));
    }

    inline Normalizer at(int j) const { return {field(0, j), field(1, j), field(2, j)}; }
  };

  Inputs inputs;
  Gradients gradients;
  Worker worker;
  ulong entry;
  int first_key;  // The SIMD group's share of the tile starts at this key.
  int slice;
  Score scoring;
  Heads<C, 1> key_heads;
  Heads<V, 1> value_heads;
  Walk<C, true> walk;
  typename T::template Share<1> keys;
  typename TV::template Share<1> values;
  typename T::Vectors key_sums;
  typename TV::Vectors value_sums;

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
    slice = int(place.unit % slices);
    scoring = Score::of(inputs, params, entry);
    scoring.load_own_words(0, first, worker);
    const Range own = scoring.band.keys.within({first, first + T::rows});
    key_heads = Heads<C, 1>::at(entry, shape.keys, shape.key_heads, head, own);
    value_heads = Heads<V, 1>::at(entry, shape.keys, shape.key_heads, head, own);
    walk = {Summary<C>::of(inputs, params, entry),
            head * C::group,
            own,
            scoring.band.queries_of(own),
            place.part,
            C::split ? int(params.parts) : 1,
            Chunk<C>::of(params),
            worker.lane};
    keys.fetch({inputs.key, key_heads, first, 0}, worker.shared, worker);
    values.fetch({inputs.value, value_heads, first, 0}, worker.shared + T::Own::bytes, worker);
  }

  // Returns the passing tile of the queries if D is C, and of their cotangents if it is V.
  template <typename D>
  inline DirectView<D, 1> source(const device uchar* array, Step step) const {
    constant AttentionShape& shape = *scoring.shape;
    return {array, Heads<D, 1>::at(entry, shape.queries, shape.heads, step.head, walk.passing),
            step.first, 0};
  }

  inline Stage<C> memory(int stage) const {
    return {worker.shared + own_bytes + stage * C::stage_bytes};
  }

  inline threadgroup float* normalizers(int stage) const {
    return reinterpret_cast<threadgroup float*>(memory(stage).rest() + Score::staged_bytes);
  }

  inline void fetch(Step step, int stage) const {
    T::Passing::fetch(source<C>(inputs.query, step), memory(stage).first(), worker);
    TV::Passing::fetch(source<V>(gradients.cotangent, step), memory(stage).second(), worker);
    scoring.fetch(memory(stage).rest(), step.head, step.first,
                  first_key - int(worker.simdgroup) * T::share, worker);
    constant AttentionShape& shape = *scoring.shape;
    const ulong head = entry * ulong(shape.heads) + ulong(step.head);
#pragma unroll 1
    for (int i = worker.number(); i < C::columns; i += 32 * C::simdgroups) {
      const ulong index = head * ulong(shape.queries) + ulong(step.first + i);
      const device float* from[] = {gradients.statistics + 2 * index,
                                    gradients.statistics + 2 * index + 1,
                                    gradients.query_sums + C::score_results * index};
#pragma unroll
      for (int field = 0; field < 3; ++field) {
        start_copy<float>(
            reinterpret_cast<threadgroup uchar*>(normalizers(stage) + field * C::columns + i),
            reinterpret_cast<const device uchar*>(from[field]), step.first + i < walk.passing.end);
      }
    }
  }

  // Finishes the normalizers that fetch() copied, which hold the total in place of the shift. A
  // thread can read its own copies before the barrier.
  inline void ready(int stage) const {
#pragma unroll 1
    for (int i = worker.number(); i < C::columns; i += 32 * C::simdgroups) {
      threadgroup float* fields = normalizers(stage) + i;
      const Normalizer finished = Normalizer::of(fields[0], fields[C::columns], 0);
      fields[0] = finished.row_max;
      fields[C::columns] = finished.shift;
    }
  }

  inline void take(Step step, int stage) {
    const Pairs pairs = {step.head,
                         {step.first, step.first + C::columns},
                         {first_key, first_key + T::share},
                         step.mask_effect,
                         memory(stage).rest()};
    if (!scoring.has_any(pairs)) return;
    const uint lane = worker.lane;
    const auto queries = T::Passing::view(source<C>(inputs.query, step), memory(stage).first());
    const auto cotangents =
        TV::Passing::view(source<V>(gradients.cotangent, step), memory(stage).second());
    Recomputed<C, 1, true> softmax = {keys.dot(queries, lane), values.dot(cotangents, lane)};
    softmax.template finish<false>(
        scoring, PassingNormalizers{normalizers(stage) + lane_column(lane)}, pairs, worker);
    TV::Products::add_weighted(value_sums, softmax.weights, cotangents.from(0, slice * V::slice),
                               lane);
    T::Products::add_weighted(key_sums, softmax.gradients, queries.from(0, slice * C::slice), lane);
    TV::Products::wait(value_sums);
    T::Products::wait(key_sums);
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
    const int column = lane_column(worker.lane);
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      const int key = first_key + lane_row(worker.lane) + row_offset(i);
      if (key >= params.shape.keys) continue;
      const bool live = key_heads.live.has(key);
      T::template store<Result>(gradients.key, key_heads.offset(key), slice * C::slice + column,
                                key_sums, i, scoring.scale, live);
      TV::template store<Result>(gradients.value, value_heads.offset(key),
                                 slice * V::slice + column, value_sums, i, 1.0f, live);
    }
  }
};

}  // namespace jmo
