// Turns products of queries and keys into scores. A score is the product times the scale, plus the
// bias, or -inf if the pair is not live.
#pragma once

#include "kernels/attention/summary.h"
#include "kernels/attention/tiles.h"

namespace jmo {

// The pairs of a query and a key that one SIMD group takes in a step. `queries` counts rows of
// Heads<C, Group>, starting at the head `head`.
struct Pairs {
  int head;
  Range queries;
  Range keys;
  uint mask_effect;
  // If the biases are staged, this points to those of the whole threadgroup.
  const threadgroup uchar* biases;
};

// The rows of the scores are queries, or keys if `Transposed` is set.
template <typename C, int Group, bool Transposed>
struct Scoring {
  using T = Tiling<C>;
  using Scores = typename T::Scores;
  using Bias = typename C::Bias;
  using Bits = typename Bias::Bits;

  // The first two constants count one lane's queries and keys, and the next two a threadgroup's.
  static constant constexpr int queries = Transposed ? Scores::columns : Scores::rows;
  static constant constexpr int keys = Transposed ? Scores::rows : Scores::columns;
  static constant constexpr int all_queries = Transposed ? C::columns : T::rows;
  static constant constexpr int all_keys = Transposed ? T::rows : C::columns;

  static constant constexpr int bias_pitch = all_keys + 8;
  static constant constexpr int bias_bytes =
      C::stages_bias ? all_queries * bias_pitch * sizeof(Bits) : 0;

  // One lane's biases, which are zeros if the call has no bias.
  struct Biases {
    Bits at[queries][keys];
  };

  constant AttentionShape* shape;
  Band band;
  float scale;
  const device Bits* bias;
  const device uchar* mask;

  static inline Scoring of(Inputs inputs, constant AttentionParams& params, ulong entry) {
    constant AttentionShape& shape = params.shape;
    const device Bits* bias = reinterpret_cast<const device Bits*>(inputs.bias);
    return {&shape, band_of(inputs, params, entry), inputs.scale[start_in(shape, entry, kScale)],
            bias + (C::biased ? start_in(shape, entry, kBias) : 0),
            inputs.mask + (C::masked ? start_in(shape, entry, kMask) : 0)};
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

  static inline ulong offset(constant ScoreStrides& strides, int head, int row) {
    return (uint(head) + uint(row) % Group) * strides.head + uint(row) / Group * strides.query;
  }

  inline bool has_any(Pairs pairs) const {
    return !band.keys_of(positions(pairs.queries)).within(pairs.keys).is_empty();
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
        reinterpret_cast<const threadgroup Bits*>(pairs.biases) + share + key_at(worker.lane);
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

  // Sets the scores of the pairs that are not live to -inf.
  inline void hide(thread Scores& scores, Pairs pairs, uint lane) const {
    const bool drops = (pairs.mask_effect & kDropsSome) != 0;
    if (!drops && band.has_every_pair(positions(pairs.queries), pairs.keys)) return;
    const int key = pairs.keys.first + key_at(lane);
#pragma unroll
    for (int i = 0; i < queries; ++i) {
      const int row = pairs.queries.first + query_at(lane, i);
      const Range steps = band.from(key).keys_of(int(uint(row) / Group));
      const device uchar* keeps = mask + offset(shape->mask, pairs.head, row) + key * C::mask_step;
#pragma unroll
      for (int j = 0; j < keys; ++j) {
        const bool live =
            steps.has(key_step(j)) && (!C::masked || keeps[key_step(j) * C::mask_step] != 0);
        thread float& score = Transposed ? scores(j, i) : scores(i, j);
        score = live ? score : -INFINITY;
      }
    }
  }

  inline Scores from_products(Scores products, Pairs pairs, Worker worker) const {
    scale_and_shift(products, pairs, worker);
    hide(products, pairs, worker.lane);
    return products;
  }
};

}  // namespace jmo
