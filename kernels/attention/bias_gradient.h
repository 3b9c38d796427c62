// The kernel for the gradient of attention's bias.
#pragma once

#include "kernels/attention/backward.h"
#include "kernels/attention/chunk.h"

namespace jmo {

// Here a unit is one matrix of the bias's gradient. Each tile of that matrix is a sum of terms,
// with one term for every batch entry and head that shares it. If the matrix has a single row,
// there is also a term for every tile of queries.
template <typename C>
struct BiasGradient {
  using V = typename C::Values;
  using T = Tiling<C>;
  using TV = Tiling<V>;
  static_assert(holds<C>(0, 0, 3), "the planner must count every sum");
  using Scores = typename T::Scores;
  using Score = Scoring<C, 1, false>;
  using Result = Saved<C, typename C::Result>;
  static constant constexpr int pitch = C::columns + 8;
  static constant constexpr int own_bytes = T::Own::bytes + TV::Own::bytes;
  static_assert(own_bytes + T::Passing::bytes + TV::Passing::bytes + Score::staged_bytes <=
                        C::shared_bytes &&
                    4 * T::rows * pitch <= C::shared_bytes,
                "the planner must allow for every tile");

  // Decodes an index along each axis, innermost first. An axis that the gradient keeps takes its
  // index from the unit's number, and an axis that is summed takes it from the term's number.
  struct Counter {
    ulong unit;
    ulong term;

    inline ulong next(ulong size, bool kept) {
      const ulong number = kept ? unit : term;
      (kept ? unit : term) = number / size;
      return number % size;
    }
  };

  Inputs inputs;
  Gradients gradients;
  Worker worker;
  Scores sums;

  static inline void run(Inputs inputs, Gradients gradients, constant AttentionParams& params,
                         Worker worker) {
    constant AttentionShape& shape = params.shape;
    const Place place = place_of(worker.group, params, C::split);
    const int key_tiles = (shape.keys + C::columns - 1) / C::columns;
    const int first_key = place.tile % key_tiles * C::columns;
    int first_query = place.tile / key_tiles * T::rows;

    BiasGradient state = {inputs, gradients, worker};
    resume<C>(state, inputs, params, worker);
    const Chunk<C> chunk = Chunk<C>::of(params);
    ulong step = chunk.first;
    for (ulong term = ulong(place.part) + step * ulong(params.parts); term < params.terms;
         term += ulong(params.parts)) {
      if (chunk.ends_before(step++)) break;
      Counter counter = {place.unit, term};
      if (C::one_row) {
        first_query =
            int(counter.next(ulong((shape.queries + T::rows - 1) / T::rows), false)) * T::rows;
      }
      const int head = int(counter.next(ulong(shape.heads), shape.bias_gradient.head != 0));
      ulong entry = 0, stride = 1;
#pragma unroll 1
      for (int i = 0; i < shape.batch_rank; stride *= shape.batch_sizes[i++]) {
        entry += stride *
                 counter.next(shape.batch_sizes[i], (shape.bias_gradient.batch_axes >> i & 1) != 0);
      }
      state.add(params, entry, head, first_query, first_key);
    }
    if (suspend<C>(state, inputs, params, worker)) return;

    device uchar* result = C::split ? partials(inputs, params, place.part) : gradients.bias;
    state.store(result, place.unit, C::one_row ? 0 : first_query, first_key, shape);
  }

  inline void add(constant AttentionParams& params, ulong entry, int head, int first_query,
                  int first_key) {
    constant AttentionShape& shape = params.shape;
    Score scoring = Score::of(inputs, params, entry);
    const Range own = scoring.band.queries.within({first_query, first_query + T::rows});
    const Range passing = scoring.band.keys_of(own).within({first_key, first_key + C::columns});
    if (passing.is_empty()) return;
    const uint effect =
        Summary<C>::of(inputs, params, entry).effect({head, head + 1}, own, passing);
    if ((effect & kKeepsSome) == 0) return;

    const int key_head = head / C::group;
    const DirectView<C, 1> keys = {
        inputs.key, Heads<C, 1>::at(entry, shape.keys, shape.key_heads, key_head, passing),
        first_key, 0};
    const DirectView<V, 1> values = {
        inputs.value, Heads<V, 1>::at(entry, shape.keys, shape.key_heads, key_head, passing),
        first_key, 0};
    const Stage<C> stage = {worker.shared + own_bytes};
    scoring.fetch(stage.rest(), head, first_query, first_key, worker);
    scoring.load_own_words(head, first_query, worker);
    T::Passing::fetch(keys, stage.first(), worker);
    TV::Passing::fetch(values, stage.second(), worker);
    typename T::template Share<1> queries;
    typename TV::template Share<1> cotangents;
    queries.fetch({inputs.query, Heads<C, 1>::at(entry, shape.queries, shape.heads, head, own),
                   first_query, 0},
                  worker.shared, worker);
    cotangents.fetch(
        {gradients.cotangent, Heads<V, 1>::at(entry, shape.queries, shape.heads, head, own),
         first_query, 0},
        worker.shared + T::Own::bytes, worker);

    const int first = first_query + int(worker.simdgroup) * T::share;
    OwnNormalizers<Scores::rows> normalizers;
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      const int query = first + lane_row(worker.lane) + row_offset(i);
      const ulong index =
          (entry * ulong(shape.heads) + ulong(head)) * ulong(shape.queries) + ulong(query);
      normalizers.rows[i] =
          own.has(query)
              ? Normalizer::of(gradients.statistics[2 * index], gradients.statistics[2 * index + 1],
                               gradients.query_sums[C::score_results * index])
              : Normalizer::of(0, 0, 0);
    }
    finish_copies();
    synchronize();

    const Pairs pairs = {
        head, {first, first + T::share}, {first_key, first_key + C::columns}, effect, stage.rest()};
    if (scoring.has_any(pairs)) {
      Recomputed<C, 1, false> softmax = {
          queries.dot(T::Passing::view(keys, stage.first()), worker.lane),
          cotangents.dot(TV::Passing::view(values, stage.second()), worker.lane)};
      softmax.template finish<true>(scoring, normalizers, pairs, worker);
#pragma unroll
      for (int e = 0; e < Scores::rows * Scores::columns; ++e) {
        const int i = e / Scores::columns, j = e % Scores::columns;
        sums(i, j) += softmax.gradients(i, j);
      }
    }
    synchronize();
  }

  template <typename Carrier>
  inline void carry(Carrier carrier) {
    carrier.carry_grid(sums);
  }

  // The sums go through threadgroup memory, so that adjacent threads write adjacent keys.
  inline void store(device uchar* result, ulong matrix, int first_query, int first_key,
                    constant AttentionShape& shape) {
    threadgroup float* tile = reinterpret_cast<threadgroup float*>(worker.shared);
    const int corner = (int(worker.simdgroup) * T::share + lane_row(worker.lane)) * pitch +
                       lane_column(worker.lane);
#pragma unroll
    for (int e = 0; e < Scores::rows * Scores::columns; ++e) {
      const int i = e / Scores::columns, j = e % Scores::columns;
      tile[corner + row_offset(i) * pitch + column_offset(j)] = sums(i, j);
    }
    synchronize();

    const int queries = C::one_row ? 1 : int(shape.queries);
    const int rows = smaller(int(T::rows), queries - first_query);
    const ulong start =
        (matrix * ulong(queries) + ulong(first_query)) * ulong(shape.keys) + ulong(first_key);
    for (int e = worker.number(); e < rows * C::columns; e += 32 * C::simdgroups) {
      const int i = int(uint(e) / C::columns), j = int(uint(e) % C::columns);
      if (first_key + j >= shape.keys) continue;
      Array<float, 1> sum = {{tile[i * pitch + j]}};
      for (int other = 1; C::one_row && other < T::rows; ++other)
        sum.at[0] += tile[other * pitch + j];
      store_pack(result, start + ulong(i) * ulong(shape.keys) + ulong(j), encode(sum, Result()));
    }
  }
};

}  // namespace jmo
