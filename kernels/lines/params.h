// The run-time parameters that the planner passes to a kernel over lines. task.h explains the
// terms. Host code includes this file too, so it holds only plain data that has the same layout
// under every compiler.
#pragma once

// Besides a mask, a family may declare this many operands that have one entry for each line.
enum { kLineOperands = 2 };

// One dimension of the input, with each operand's stride along it, counted in that operand's
// entries.
struct Dim {
  uint64_t size;
  uint64_t stride;
  uint64_t mask_stride;
  // These follow the order in which the operands are declared.
  uint64_t line_strides[kLineOperands];
};

// At most two dimensions have size 1, so this many are enough for any array of 2^38 elements.
enum { kMaxDims = 40 };

struct Params {
  // The input has this many elements.
  uint64_t elements;
  // Each line is a row, or a pack of adjacent columns.
  uint64_t lines;
  // It takes this many threadgroups to cover the lines once.
  uint64_t line_groups;
  // This launch starts at this group, since a grid can be too large for one launch.
  uint64_t first_group;
  // The array has this many columns before its rows are bundled.
  uint64_t columns;
  // A fill's index starts again after this many elements.
  uint64_t period;

  // This is the innermost reduced dimension. One run along it is a segment of a line.
  Dim inner_dim;
  // A segment has this many packs.
  uint64_t segment_slots;
  // A line has this many packs.
  uint64_t slots;
  // A line has this many tiles.
  uint64_t tiles;
  // One part of a split line has this many tiles.
  uint64_t part_tiles;
  uint32_t parts;
  // A launch that resumes finds this many saved states for each line.
  uint32_t partials;
  // This many tiles wait in threadgroup memory for the second pass.
  uint32_t stashed_tiles;

  uint32_t mask_step;  // The mask's stride within a pack is 0 or 1.
  float correction;
  uint32_t selected;  // This is the k of top-k.
  uint32_t step;      // A search that takes several launches numbers them here.

  uint32_t kept_rank;
  // This many dimensions are reduced besides `inner_dim`.
  uint32_t outer_rank;
  // The kept dimensions come first, then the outer reduced ones, each innermost first.
  Dim dims[kMaxDims];
};
