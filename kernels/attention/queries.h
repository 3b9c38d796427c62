// A threadgroup's own tile of queries, and the tiles of keys and values that pass it. The forward
// pass and the gradient of the queries share this code.
#pragma once

#include "kernels/attention/scores.h"
#include "kernels/attention/walk.h"

namespace jmo {

// Here a unit is one key head of one batch entry. Threadgroup memory holds the group's `Owned`
// tiles first, and then the stages for the passing tiles.
template <typename C, int Owned>
struct QueryTile {
  using T = Tiling<C>;
  using Score = Scoring<C, C::group, false>;
  using View = typename Choose<(C::stages > 0), StagedView<C>, DirectView<C, 1>>::Type;
  static constant constexpr int stage_bytes = 2 * T::Passing::bytes + Score::bias_bytes;
  static_assert(Owned * T::Own::bytes + C::stages * stage_bytes <= C::shared_bytes,
                "the planner must allow for every tile");

  Inputs inputs;
  Worker worker;
  ulong first_head;  // This counts heads over the whole batch.
  int first_row;
  Score scoring;
  Heads<C, C::group> queries;
  Heads<C, 1> keys;
  Walk<C, false> walk;

  static inline QueryTile of(Inputs inputs, constant AttentionParams& params, Worker worker) {
    constant AttentionShape& shape = params.shape;
    const Place place = place_of(worker.group, params, C::split);
    const ulong entry = place.unit / ulong(shape.key_heads);
    const int key_head = int(place.unit % ulong(shape.key_heads)), head = key_head * C::group;
    // Under a causal mask the last queries take longest, so they start first.
    const int first_row = (params.tiles - 1 - place.tile) * T::rows;
    const Score scoring = Score::of(inputs, params, entry);
    const Range own =
        Score::positions({first_row, first_row + T::rows}).within(scoring.band.queries);
    const Range passing = scoring.band.keys_of(own);
    return {inputs,
            worker,
            place.unit * C::group,
            first_row,
            scoring,
            Heads<C, C::group>::at(entry, shape.queries, shape.heads, head, own),
            Heads<C, 1>::at(entry, shape.keys, shape.key_heads, key_head, passing),
            {Summary<C>::of(inputs, params, entry), head, own, passing, place.part,
             C::split ? int(params.parts) : 1, Chunk<C>::of(params)}};
  }

  inline DirectView<C, C::group> own(const device uchar* array) const {
    return {array, queries, first_row, 0};
  }

  // Returns the passing keys if `which` is 0, and the values if it is 1.
  inline DirectView<C, 1> source(Step step, int which) const {
    return {which == 0 ? inputs.key : inputs.value, keys, step.first, 0};
  }

  // A stage holds the keys, the values and the biases, in that order.
  inline threadgroup uchar* memory(int stage, int which) const {
    return worker.shared + Owned * T::Own::bytes + stage * stage_bytes + which * T::Passing::bytes;
  }

  inline void fetch(Step step, int stage) const {
    T::Passing::fetch(source(step, 0), memory(stage, 0), worker);
    T::Passing::fetch(source(step, 1), memory(stage, 1), worker);
    scoring.fetch_biases(memory(stage, 2), step.head, first_row, step.first, worker);
  }

  inline View passing(Step step, int stage, int which) const {
    return T::Passing::view(source(step, which), memory(stage, which));
  }

  inline int first_of_share() const { return first_row + int(worker.simdgroup) * T::share; }

  inline Pairs pairs(Step step, int stage) const {
    return {step.head,
            {first_of_share(), first_of_share() + T::share},
            {step.first, step.first + C::columns},
            step.mask_effect,
            memory(stage, 2)};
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
