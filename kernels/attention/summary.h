// Summarises a mask, or a mask function, with one byte for each square cell of the pairs. The
// summary lets a kernel skip a tile that is hidden, and skip the masking of a tile that is kept
// whole.
#pragma once

#include "kernels/attention/functions.h"

namespace jmo {

constant constexpr uint kKeepsSome = 1, kDropsSome = 2;

// The cell that a SIMD group summarises.
struct Cell {
  ulong number;
  ulong matrix;
  Range rows;
  Range columns;

  static inline Cell of(constant AttentionParams& params, ulong number) {
    const int bits = params.cell_bits, size = 1 << bits;
    const ulong wide = ulong((params.mask_columns + size - 1) >> bits);
    const ulong tall = ulong((params.mask_rows + size - 1) >> bits);
    const int row = int(number / wide % tall) << bits, column = int(number % wide) << bits;
    return {number,
            number / wide / tall,
            {row, smaller(row + size, params.mask_rows)},
            {column, smaller(column + size, params.mask_columns)}};
  }

  // Takes whether the lane found that all of its pairs are kept, and that none is.
  inline void write(Inputs inputs, bool all, bool none, uint lane) const {
    const uint effect =
        (metal::simd_all(none) ? 0 : kKeepsSome) | (metal::simd_all(all) ? 0 : kDropsSome);
    if (lane == 0) inputs.workspace[number] = uchar(effect);
  }
};

// The kernel that summarises a mask. The units are the mask's matrices.
template <typename C>
struct Summarize {
  template <typename Results>
  static inline void run(Inputs inputs, Results, constant AttentionParams& params, Worker worker) {
    const Cell cell = Cell::of(params, worker.group * C::simdgroups + worker.simdgroup);
    if (cell.matrix >= params.units) return;
    const ulong columns = ulong(params.mask_columns);
    const device uchar* mask = inputs.mask + cell.matrix * ulong(params.mask_rows) * columns;
    bool all = true, none = true;
    for (int i = cell.rows.first; i < cell.rows.end; i += 16) {
#pragma unroll
      for (int e = 0; e < (16 << kLeastCellBits) / 32; ++e) {
        const int row = smaller(i + e % 16, cell.rows.end - 1);
        const int column =
            smaller(cell.columns.first + e / 16 * 32 + int(worker.lane), cell.columns.end - 1);
        const bool keeps = mask[ulong(row) * columns + ulong(column)] != 0;
        all &= keeps;
        none &= !keeps;
      }
    }
    cell.write(inputs, all, none, worker.lane);
  }
};

// The kernel that summarises a mask function, together with any mask. The units are the batch
// entries, or their heads if those differ. It looks only at the cells that meet the band.
template <typename C>
struct SummarizeFunction {
  using Words = typename Arguments<C>::Words;

  template <typename Results>
  static inline void run(Inputs inputs, Results, constant AttentionParams& params, Worker worker) {
    constant AttentionShape& shape = params.shape;
    const Cell cell = Cell::of(params, worker.group * C::simdgroups + worker.simdgroup);
    if (cell.matrix >= params.units) return;
    const ulong heads = params.summary.head != 0 ? ulong(shape.heads) : 1,
                entry = cell.matrix / heads;
    const int head = int(cell.matrix % heads);
    const Range keys = band_of(inputs, params, entry).keys_of(cell.rows).within(cell.columns);
    const Arguments<C> arguments = Arguments<C>::of(inputs, shape, entry);
    const device uchar* mask = inputs.mask + (C::masked ? start_in(shape, entry, shape.mask) : 0);

    bool all = true, none = true;
    for (int first = keys.first; first < keys.end; first += 64) {
      int columns[2];
      Words of_keys[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        columns[j] = smaller(first + 32 * j + int(worker.lane), keys.end - 1);
        of_keys[j] = arguments.template load<true>(0, columns[j]);
      }
      for (int i = cell.rows.first; i < cell.rows.end; i += 8) {
#pragma unroll
        for (int e = 0; e < 16; ++e) {
          const int row = smaller(i + e / 2, cell.rows.end - 1);
          bool keeps =
              arguments.keeps(head, arguments.template load<false>(head, row), of_keys[e % 2]);
          if (C::masked) {
            keeps &= mask[Arguments<C>::offset(shape.mask, head, row) +
                          uint(columns[e % 2]) * shape.mask.key] != 0;
          }
          all &= keeps;
          none &= !keeps;
        }
      }
    }
    cell.write(inputs, all, none, worker.lane);
  }
};

// Reads the summary of one batch entry.
template <typename C>
struct Summary {
  const device uchar* cells;
  ulong head_stride;
  int row_stride;
  int bits;

  static inline Summary of(Inputs inputs, constant AttentionParams& params, ulong entry) {
    if (!C::summarized) return {};
    return {inputs.workspace + start_in(params.shape, entry, params.summary), params.summary.head,
            int(params.summary.query), params.cell_bits};
  }

  // Returns what the mask may do to these pairs, as kKeepsSome and kDropsSome. None of the ranges
  // may be empty.
  inline uint effect(Range heads, Range queries, Range keys) const {
    if (!C::summarized) return kKeepsSome | (C::masked || C::has_mask_function ? kDropsSome : 0);
    if (head_stride == 0) heads = {0, 1};
    if (row_stride == 0) queries = {0, 1};
    uint found = 0;
#pragma unroll 1
    for (int head = heads.first; head < heads.end; ++head) {
#pragma unroll 1
      for (int i = queries.first >> bits; i << bits < queries.end; ++i) {
        const device uchar* row = cells + ulong(head) * head_stride + ulong(i) * ulong(row_stride);
#pragma unroll 1
        for (int j = keys.first >> bits; j << bits < keys.end; ++j) found |= row[j];
      }
    }
    return found;
  }
};

}  // namespace jmo
