// Turns products of queries and keys into scores. A score is the product times the scale, plus the
// bias, as the score function changes that. It is -inf if the pair is not live.
#pragma once

#include "kernels/attention/dropout.h"
#include "kernels/attention/summary.h"

namespace jmo {

// The rows of the scores are queries, or keys if `Transposed` is set.
template <typename C, int Group, bool Transposed>
struct Scoring {
  using T = Tiling<C>;
  using Scores = typename T::Scores;
  using Bias = typename C::Bias;
  using Bits = typename Bias::Bits;
  using Words = typename Arguments<C>::Words;

  // The first two constants count one lane's queries and keys, and the next two a threadgroup's.
  static constant constexpr int queries = Transposed ? Scores::columns : Scores::rows;
  static constant constexpr int keys = Transposed ? Scores::rows : Scores::columns;
  static constant constexpr int all_queries = Transposed ? C::columns : T::rows;
  static constant constexpr int all_keys = Transposed ? T::rows : C::columns;

  static constant constexpr int bias_pitch = all_keys + 8;
  static constant constexpr int bias_bytes =
      C::stages_bias ? all_queries * bias_pitch * sizeof(Bits) : 0;
  static constant constexpr int field_bytes =
      4 * C::columns * (Transposed ? Arguments<C>::query_words : Arguments<C>::key_words);
  static constant constexpr int staged_bytes = bias_bytes + field_bytes;

  // One lane's biases, which are zeros if the call has no bias.
  struct Biases {
    Bits at[queries][keys];
  };

  constant AttentionShape* shape;
  Band band;
  float scale;
  const device Bits* bias;
  const device uchar* mask;
  Arguments<C> arguments;
  Dropout<C, Group, Transposed> dropout;
  Words own_words[Scores::rows];

  static inline Scoring of(Inputs inputs, constant AttentionParams& params, ulong entry) {
    constant AttentionShape& shape = params.shape;
    const device Bits* bias = reinterpret_cast<const device Bits*>(inputs.bias);
    return {&shape,
            band_of(inputs, params, entry),
            inputs.scale[start_in(shape, entry, shape.scale)],
            bias + (C::biased ? start_in(shape, entry, shape.bias) : 0),
            inputs.mask + (C::masked ? start_in(shape, entry, shape.mask) : 0),
            Arguments<C>::of(inputs, shape, entry),
            Dropout<C, Group, Transposed>::of(inputs, shape, entry)};
  }

  // Loads the fields of the lane's rows, in an own tile that starts at row `first`.
  inline void load_own_words(int head, int first, Worker worker) {
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      const uint row =
          uint(first + int(worker.simdgroup) * T::share + lane_row(worker.lane) + row_offset(i));
      own_words[i] = arguments.template load<Transposed>(head + int(row % Group), int(row / Group));
    }
  }

  static inline Range positions(Range rows) {
    return {rows.first / Group, (rows.end + Group - 1) / Group};
  }

  // A lane's i-th query lies query_at(lane, i) after the first query of its SIMD group, and its
  // j-th key lies key_at(lane) + key_step(j) after the first key.
  static inline int query_at(uint lane, int i) {
    return Transposed ? lane_column(lane) + column_offset(i) : lane_row(lane) + row_offset(i);
  }

  static inline int key_at(uint lane) { return Transposed ? lane_row(lane) : lane_column(lane); }
  static inline int key_step(int j) { return Transposed ? row_offset(j) : column_offset(j); }

  static inline ulong offset(constant Strides& strides, int head, int row) {
    return (uint(head) + uint(row) % Group) * strides.head + uint(row) / Group * strides.query;
  }

  static inline int head_of(Pairs pairs, uint lane, int i) {
    return pairs.head + int(uint(pairs.queries.first + query_at(lane, i)) % Group);
  }

  static inline int query_position(Pairs pairs, uint lane, int i) {
    return int(uint(pairs.queries.first + query_at(lane, i)) / Group);
  }

  // These two functions give the words of the lane's i-th query, and of its j-th key.
  inline Words query_words(Pairs pairs, uint lane, int i) const {
    return Arguments<C>::template with_position<false>(
        Transposed ? passing_words(pairs, lane, i) : own_words[Transposed ? 0 : i],
        query_position(pairs, lane, i));
  }

  inline Words key_words(Pairs pairs, uint lane, int j) const {
    return Arguments<C>::template with_position<true>(
        Transposed ? own_words[Transposed ? j : 0] : passing_words(pairs, lane, j),
        pairs.keys.first + key_at(lane) + key_step(j));
  }

  // Gives the key's position minus the query's as a float, and then the reverse. Each is a constant
  // added to that of the lane's first pair, so the compiler sees that the pairs on a diagonal share
  // it.
  static inline Array<uint, 2> distances(Pairs pairs, uint lane, int i, int j) {
    const int from = Group == 1 ? 0 : i;
    const int first = pairs.keys.first + key_at(lane) - query_position(pairs, lane, from);
    const int step = key_step(j) - (query_at(0, i) - query_at(0, from));
    return {
        {as_type<uint>(float(first) + float(step)), as_type<uint>(float(-first) + float(-step))}};
  }

  static inline Words passing_words(Pairs pairs, uint lane, int column) {
    return Arguments<C>::template staged<!Transposed>(
        pairs.staged + bias_bytes, lane_column(lane) + column_offset(column / 2 * 2), column % 2);
  }

  // SIMD groups that multiply jointly all get the same answer.
  inline bool has_any(Pairs pairs) const {
    constexpr uint rows = T::Products::rows;
    const int first = int(uint(Transposed ? pairs.keys.first : pairs.queries.first) / rows * rows);
    const Range own = {first, first + int(rows)};
    return Transposed ? !band.keys_of(pairs.queries).within(own).is_empty()
                      : !band.keys_of(positions(own)).within(pairs.keys).is_empty();
  }

  // Starts to copy what a step needs besides its tiles to threadgroup memory.
  inline void fetch(threadgroup uchar* memory, int head, int first_row, int first_key,
                    Worker worker) const {
    fetch_biases(memory, head, first_row, first_key, worker);
    arguments.template fetch<!Transposed>(memory + bias_bytes, head,
                                          Transposed ? first_row : first_key, worker);
  }

  // Starts to copy a tile of biases to threadgroup memory. The planner asks for this only if each
  // row of the bias is a whole number of packs.
  inline void fetch_biases(threadgroup uchar* memory, int head, int first_row, int first_key,
                           Worker worker) const {
    if (!C::stages_bias) return;
    constexpr int width = 16 / sizeof(Bits), packs = all_keys / width, threads = 32 * C::simdgroups;
#pragma unroll
    for (int first = 0; first < all_queries * packs; first += threads) {
      const uint number = uint(first + worker.number());
      const int row = int(number / packs), column = int(number % packs) * width;
      if (all_queries * packs % threads != 0 && row >= all_queries) break;
      const device Bits* from =
          bias + offset(shape->bias, head, first_row + row) + first_key + column;
      start_copy<Pack<Bias, width>>(
          memory + (row * bias_pitch + column) * int(sizeof(Bits)),
          reinterpret_cast<const device uchar*>(from),
          first_row + row < shape->queries * Group && first_key + column < shape->keys);
    }
  }

  // The branches that load the biases join before any bias is used. Otherwise a compiler may wait
  // for some loads before it has issued the rest, which costs up to 12% if the biases are not
  // staged.
  inline void scale_and_shift(thread Scores& scores, Pairs pairs, Worker worker) const {
    const bool inside =
        pairs.queries.end <= shape->queries * Group && pairs.keys.end <= shape->keys;
    const Biases biases = !C::biased || C::stages_bias || inside ? load_biases<false>(pairs, worker)
                                                                 : load_biases<true>(pairs, worker);
#pragma unroll
    for (int i = 0; i < queries; ++i) {
#pragma unroll
      for (int j = 0; j < keys; ++j) {
        // This is an fma even with no bias, so that the product cannot fuse with anything else. All
        // the kernels must round a score in the same way.
        thread float& score = Transposed ? scores(j, i) : scores(i, j);
        score = metal::fma(score, scale, Bias::decode(biases.at[i][j]));
      }
    }
  }

  template <bool Checks>
  inline Biases load_biases(Pairs pairs, Worker worker) const {
    const int key = pairs.keys.first + key_at(worker.lane);
    const int share = int(worker.simdgroup) * T::share * (Transposed ? 1 : bias_pitch);
    const threadgroup Bits* staged =
        reinterpret_cast<const threadgroup Bits*>(pairs.staged) + share + key_at(worker.lane);
    Biases biases = {};
#pragma unroll
    for (int i = 0; i < queries; ++i) {
      const int row = pairs.queries.first + query_at(worker.lane, i);
      const int left = row < shape->queries * Group ? shape->keys - key : 0;
      const device Bits* direct = bias + offset(shape->bias, pairs.head, row) + key * C::bias_step;
#pragma unroll
      for (int j = 0; j < keys; ++j) {
        if (C::stages_bias) {
          biases.at[i][j] = staged[query_at(worker.lane, i) * bias_pitch + key_step(j)];
        } else if (C::biased && (!Checks || key_step(j) < left)) {
          biases.at[i][j] = direct[key_step(j) * C::bias_step];
        }
      }
    }
    return biases;
  }

  // Sets the scores of the pairs that are not live to -inf. Returns false if no pair can be hidden,
  // even by its bias.
  inline bool hide(thread Scores& scores, Pairs pairs, uint lane) const {
    const bool drops = (pairs.mask_effect & kDropsSome) != 0;
    if (!drops && band.has_every_pair(positions(pairs.queries), pairs.keys)) return C::biased;
    const int key = pairs.keys.first + key_at(lane);
#pragma unroll
    for (int i = 0; i < queries; ++i) {
      const int row = pairs.queries.first + query_at(lane, i);
      const Range steps = band.from(key).keys_of(int(uint(row) / Group));
      const device uchar* keeps = mask + offset(shape->mask, pairs.head, row) + key * C::mask_step;
#pragma unroll
      for (int j = 0; j < keys; ++j) {
        const bool is_shown = arguments.keeps(head_of(pairs, lane, i), query_words(pairs, lane, i),
                                              key_words(pairs, lane, j));
        const bool live = steps.has(key_step(j)) && is_shown &&
                          (!C::masked || keeps[key_step(j) * C::mask_step] != 0);
        thread float& score = Transposed ? scores(j, i) : scores(i, j);
        score = live ? score : -INFINITY;
      }
    }
    return true;
  }

  // Evaluates a function for the score in a row and a column of the lane's.
  template <typename Function>
  inline auto evaluate(float score, Pairs pairs, uint lane, int row, int column) const {
    const int i = Transposed ? column : row, j = Transposed ? row : column;
    Words key = key_words(pairs, lane, j);
    key.at[0] = as_type<uint>(score);
    return Function::at(query_words(pairs, lane, i), key, distances(pairs, lane, i, j),
                        arguments.tables_of(head_of(pairs, lane, i)));
  }

  // Calls hide(), and returns whether this SIMD group's scores may use the short version of the
  // score function. They may if none is hidden, and if every argument of tanh is near 0, as under a
  // soft cap.
  inline bool hide_and_check(thread Scores& scores, Pairs pairs, uint lane) const {
    if (hide(scores, pairs, lane)) return !C::has_score_function;
    if (C::tanh_arguments == 0) return true;
    float largest[Scores::rows] = {};
#pragma unroll
    for (int e = 0; e < Scores::rows * Scores::columns; ++e) {
      const int i = e % Scores::rows, j = e / Scores::rows;
      const auto factors = evaluate<typename C::TanhArguments>(scores(i, j), pairs, lane, i, j);
#pragma unroll
      for (int r = 0; r < C::tanh_arguments; ++r)
        largest[i] = metal::fmax(largest[i], metal::fabs(factors.at[2 * r]));
    }
#pragma unroll
    for (int i = 1; i < Scores::rows; ++i) largest[0] = metal::fmax(largest[0], largest[i]);
    return metal::simd_all(largest[0] < NearTanh::end());
  }

  // Applies the score function. In the backward pass, the new score is followed by its derivatives.
  // A score of -inf stays so, and its derivatives are 0, whatever the function makes of it. The
  // short version gives the same bits.
  template <bool IsShort>
  inline Array<float, C::score_results> modified(float score, Pairs pairs, uint lane, int row,
                                                 int column) const {
    using Function =
        typename Choose<IsShort, typename C::NearScoreFunction, typename C::ScoreFunction>::Type;
    const auto factors = evaluate<Function>(score, pairs, lane, row, column);
    Array<float, C::score_results> results;
#pragma unroll
    for (int r = 0; r < C::score_results; ++r) {
      results.at[r] = IsShort || score != -INFINITY ? factors.at[2 * r] : r == 0 ? -INFINITY : 0.0f;
    }
    return results;
  }

  template <bool IsShort>
  inline void modify(thread Scores& scores, Pairs pairs, uint lane) const {
#pragma unroll
    for (int e = 0; e < Scores::rows * Scores::columns; ++e) {
      const int i = e % Scores::rows, j = e / Scores::rows;
      scores(i, j) = modified<IsShort>(scores(i, j), pairs, lane, i, j).at[0];
    }
  }

  // With no bias and no tanh, the short version of the function serves every tile, provided that
  // the pairs are hidden after it.
  inline void hide_and_modify(thread Scores& scores, Pairs pairs, uint lane) const {
    if (!C::has_score_function || (!C::biased && C::tanh_arguments == 0)) {
      if (C::has_score_function) modify<true>(scores, pairs, lane);
      hide(scores, pairs, lane);
    } else if (hide_and_check(scores, pairs, lane)) {
      modify<true>(scores, pairs, lane);
    } else {
      modify<false>(scores, pairs, lane);
    }
  }
};

}  // namespace jmo
