// The run-time parameters of the pairwise kernels. Host code includes this file too, so it holds
// only plain data that has the same layout under every compiler.
#pragma once

// A threadgroup takes one *band* of rows, against one *part* of the columns. The bands of all the
// batch entries are numbered together. Strides count words, and are 0 for a shared operand.
//
// A long walk takes several launches, which are its *legs*. In each, the parts take the next
// `parts * part_tiles` tiles, and merge what they find into the states that they saved before.
struct PairwiseParams {
  uint64_t rows;
  uint64_t row_stride;
  uint64_t column_stride;
  uint64_t table_stride;

  uint64_t entry_bands;  // Each batch entry has this many bands.
  uint64_t first_tile;   // This leg starts here.
  uint64_t first_band;   // The workspace holds the states of `bands` bands, from this one on.
  uint32_t bands;
  uint32_t first_group;

  uint32_t columns;
  uint32_t parts;
  uint32_t part_tiles;
  uint32_t tile_step;  // A part's tiles are taken in steps of this many, modulo their count.
};
