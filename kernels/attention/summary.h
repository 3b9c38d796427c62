// Summarises a mask with one byte for each square cell of it. The summary lets a kernel skip a tile
// that the mask hides, and skip reading the mask for a tile that it keeps whole.
#pragma once

#include "kernels/attention/entry.h"

namespace jmo {

constant constexpr uint kKeepsSome = 1, kDropsSome = 2;

inline int cells_along(int size) { return (size + kCell - 1) / kCell; }

// The kernel that writes the summary. Each SIMD group takes one cell, and the units are the mask's
// matrices.
template <typename C>
struct Summarize {
  template <typename Results>
  static inline void run(Inputs inputs, Results, constant AttentionParams& params, Worker worker) {
    const int rows = params.mask_rows, columns = params.mask_columns;
    const ulong wide = ulong(cells_along(columns)), tall = ulong(cells_along(rows));
    const ulong cell = worker.group * C::simdgroups + worker.simdgroup, matrix = cell / wide / tall;
    if (matrix >= params.units) return;
    const int first_row = int(cell / wide % tall) * kCell, first_column = int(cell % wide) * kCell;

    const device uchar* mask = inputs.mask + matrix * ulong(rows) * ulong(columns);
    bool all = true, none = true;
    for (int i = first_row; i < smaller(first_row + kCell, rows); i += 16) {
#pragma unroll
      for (int e = 0; e < 16 * kCell / 32; ++e) {
        const int row = smaller(i + e % 16, rows - 1);
        const int column = smaller(first_column + e / 16 * 32 + int(worker.lane), columns - 1);
        const bool keeps = mask[ulong(row) * ulong(columns) + ulong(column)] != 0;
        all &= keeps;
        none &= !keeps;
      }
    }
    all = metal::simd_all(all);
    none = metal::simd_all(none);
    if (worker.lane == 0)
      inputs.workspace[cell] = uchar((none ? 0 : kKeepsSome) | (all ? 0 : kDropsSome));
  }
};

// Reads the summary of one batch entry.
template <typename C>
struct Summary {
  const device uchar* cells;
  ulong head_stride;
  int row_stride;

  static inline Summary of(Inputs inputs, constant AttentionParams& params, ulong entry) {
    if (!C::summarized) return {};
    const int wide = cells_along(params.mask_columns);
    const ulong size = ulong(wide) * ulong(cells_along(params.mask_rows));
    const ulong matrix = start_in(params.shape, entry, kMask) /
                         (ulong(params.mask_rows) * ulong(params.mask_columns));
    return {inputs.workspace + matrix * size, params.shape.mask.head ? size : 0,
            params.shape.mask.query ? wide : 0};
  }

  // Returns what the mask may do to these pairs, as kKeepsSome and kDropsSome. None of the ranges
  // may be empty.
  inline uint effect(Range heads, Range queries, Range keys) const {
    if (!C::summarized) return kKeepsSome | (C::masked ? kDropsSome : 0);
    if (head_stride == 0) heads = {0, 1};
    if (row_stride == 0) queries = {0, 1};
    uint found = 0;
    for (int head = heads.first; head < heads.end; ++head) {
      for (int i = queries.first / kCell; i * kCell < queries.end; ++i) {
        const device uchar* row = cells + ulong(head) * head_stride + ulong(i) * ulong(row_stride);
        for (int j = keys.first / kCell; j * kCell < keys.end; ++j) found |= row[j];
      }
    }
    return found;
  }
};

}  // namespace jmo
