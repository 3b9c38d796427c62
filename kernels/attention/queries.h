// A threadgroup's own tile of queries, and the tiles of keys and values that pass it. The forward
// pass and the gradient of the queries share this code.
#pragma once

#include "kernels/attention/scores.h"
#include "kernels/attention/walk.h"

namespace jmo {

// Here a unit is one key head of one batch entry. Threadgroup memory holds the group's own tiles
// first, in `OwnBytes`, and then the stages for the passing tiles.
template <typename C, int OwnBytes>
struct QueryTile {
  using V = typename C::Values;
  using T = Tiling<C>;
  using TV = Tiling<V>;
  using Score = Scoring<C, C::group, false>;
  static_assert(T::Passing::bytes + TV::Passing::bytes + Score::staged_bytes <= C::stage_bytes &&
                    OwnBytes + (C::stages == 2 ? 2 : 1) * C::stage_bytes <= C::shared_bytes,
                "the planner must allow for every tile");

  Inputs inputs;
  Worker worker;
  ulong entry;
  ulong first_head;  // This counts heads over the whole batch.
  int first_row;
  Score scoring;
  Heads<C, C::group> queries;
  Heads<V, C::group> outputs;
  Heads<C, 1> keys;
  Heads<V, 1> values;
  Walk<C, false> walk;

  static inline QueryTile of(Inputs inputs, constant AttentionParams& params, Worker worker) {
    constant AttentionShape& shape = params.shape;
    const Place place = place_of(worker.group, params, C::split);
    const ulong entry = place.unit / ulong(shape.key_heads);
    const int key_head = int(place.unit % ulong(shape.key_heads)), head = key_head * C::group;
    // Under a causal mask the last queries take longest, so they start first.
    const int first_row = (params.tiles - 1 - place.tile) * T::rows;
    Score scoring = Score::of(inputs, params, entry);
    scoring.load_own_words(head, first_row, worker);
    const Range own =
        Score::positions({first_row, first_row + T::rows}).within(scoring.band.queries);
    const Range passing = scoring.band.keys_of(own);
    return {inputs,
            worker,
            entry,
            place.unit * C::group,
            first_row,
            scoring,
            Heads<C, C::group>::at(entry, shape.queries, shape.heads, head, own),
            Heads<V, C::group>::at(entry, shape.queries, shape.heads, head, own),
            Heads<C, 1>::at(entry, shape.keys, shape.key_heads, key_head, passing),
            Heads<V, 1>::at(entry, shape.keys, shape.key_heads, key_head, passing),
            {Summary<C>::of(inputs, params, entry), head, own, passing, place.part,
             C::split ? int(params.parts) : 1, Chunk<C>::of(params), worker.lane}};
  }

  inline DirectView<C, C::group> own_queries() const {
    return {inputs.query, queries, first_row, 0};
  }

  // Returns the own tile of an array that is shaped like the output.
  inline DirectView<V, C::group> own(const device uchar* array) const {
    return {array, outputs, first_row, 0};
  }

  inline DirectView<C, 1> key_source(Step step) const { return {inputs.key, keys, step.first, 0}; }
  inline DirectView<V, 1> value_source(Step step) const {
    return {inputs.value, values, step.first, 0};
  }

  inline Stage<C> memory(int stage) const {
    return {worker.shared + OwnBytes + stage * C::stage_bytes};
  }

  inline void fetch(Step step, int stage) const {
    T::Passing::fetch(key_source(step), memory(stage).first(), worker);
    TV::Passing::fetch(value_source(step), memory(stage).second(), worker);
    scoring.fetch(memory(stage).rest(), step.head, first_row, step.first, worker);
  }

  inline typename T::View passing_keys(Step step, int stage) const {
    return T::Passing::view(key_source(step), memory(stage).first());
  }

  inline typename TV::View passing_values(Step step, int stage) const {
    return TV::Passing::view(value_source(step), memory(stage).second());
  }

  inline int first_of_share() const { return first_row + int(worker.simdgroup) * T::share; }

  inline Pairs pairs(Step step, int stage) const {
    return {step.head,
            {first_of_share(), first_of_share() + T::share},
            {step.first, step.first + C::columns},
            step.mask_effect,
            memory(stage).rest()};
  }

  // These three functions give the lane's i-th row, whether the array has that row, and its index
  // in an array that is shaped like the statistics.
  inline int row(int i) const { return first_of_share() + lane_row(worker.lane) + row_offset(i); }
  inline bool exists(int i) const { return row(i) < scoring.shape->queries * C::group; }

  inline ulong index(int i) const {
    const uint own_row = uint(row(i));
    return (first_head + own_row % C::group) * ulong(scoring.shape->queries) + own_row / C::group;
  }
};

}  // namespace jmo
