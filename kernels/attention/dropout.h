// Draws the pairs that dropout keeps. Each kernel draws them again, so no mask is stored.
#pragma once

#include "kernels/attention/tiles.h"
#include "kernels/lib/random.h"

namespace jmo {

// For each of a lane's rows of scores, bit j says whether dropout keeps the lane's j-th column.
template <typename C>
struct Kept {
  uint rows[Tiling<C>::Scores::rows];

  inline bool has(int row, int column) const {
    return C::dropout_bits == 0 || (rows[row] & 1u << column) != 0;
  }
};

// The rows of the scores are queries, or keys if `Transposed` is set.
template <typename C, int Group, bool Transposed>
struct Dropout {
  using Scores = typename Tiling<C>::Scores;
  static_assert(Scores::columns <= 32, "a word must have a bit for each column");

  constant AttentionShape* shape;
  const device uint* starts;
  Key key;
  ulong limit;
  float factor;  // The weights that are kept are multiplied by this.

  static inline Dropout of(Inputs inputs, constant AttentionShape& shape, ulong entry) {
    if (C::dropout_bits == 0) return {&shape, inputs.dropout_starts, {}, 0, 1.0f};
    const device DropoutSettings& settings = *reinterpret_cast<const device DropoutSettings*>(
        inputs.dropout + start_in(shape, entry, shape.dropout));
    return {&shape,
            inputs.dropout_starts + start_in(shape, entry, shape.dropout_starts),
            {settings.key[0], settings.key[1]},
            ulong(settings.limit[1]) << 32 | settings.limit[0],
            settings.factor};
  }

  inline float applied(float x, bool is_kept) const {
    return C::dropout_bits == 0 ? x : x * (is_kept ? factor : 0.0f);
  }

  // Returns the index of a pair's random bits.
  inline ulong index(int head, uint row, uint position) const {
    const device uint* start = starts + (uint(head) + row % Group) * shape->dropout_starts.head;
    return (ulong(start[1]) << 32 | start[0]) + ulong(row / Group) * uint(shape->keys) + position;
  }

  inline bool keeps(ulong index) const {
    return C::dropout_bits == 64 ? random_bits<ulong>(key, index) <= limit
                                 : random_bits<uint>(key, index) <= uint(limit);
  }

  // Threefry takes some 70 instructions, so the loop over the columns is not unrolled. It goes from
  // the last column to the first, and shifts each bit in.
  inline Kept<C> draw(Pairs pairs, uint lane) const {
    Kept<C> kept = {};
    if (C::dropout_bits == 0) return kept;
    const ulong stride = Transposed ? ulong(shape->keys) : 1;
    const uint column = uint(lane_column(lane) + column_offset(Scores::columns - 2));
    ulong indices[Scores::rows];
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      const uint row = uint(lane_row(lane) + row_offset(i));
      indices[i] = index(pairs.head, uint(pairs.queries.first) + (Transposed ? column : row),
                         uint(pairs.keys.first) + (Transposed ? row : column));
    }
#pragma unroll 1
    for (int j = 0; j < Scores::columns; j += 2) {
#pragma unroll
      for (int i = 0; i < Scores::rows; ++i) {
        kept.rows[i] <<= 2;
        if (keeps(indices[i])) kept.rows[i] |= 1;
        if (keeps(indices[i] + stride)) kept.rows[i] |= 2;
        indices[i] -= ulong(column_offset(2)) * stride;
      }
    }
    return kept;
  }
};

}  // namespace jmo
