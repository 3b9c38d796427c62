// What the planner tells a kernel at run time. Host code includes this file too, so it is plain
// data with one layout everywhere.
#pragma once

// Besides a mask, a family may declare this many operands that have one entry for each line.
enum { kLineOperands = 2 };

// One dimension of the input, with each operand's stride along it, in entries.
struct Dim {
  uint64_t size;
  uint64_t stride;
  uint64_t mask_stride;
  uint64_t line_strides[kLineOperands];  // in the order of their declaration
};

// Every dimension but two has size 2 or more, so this is room for arrays of 2^38 elements.
enum { kMaxDims = 40 };

struct Params {
  uint64_t elements;     // in the input
  uint64_t lines;        // rows, or packs of adjacent columns
  uint64_t line_groups;  // groups that it takes to cover the lines once
  uint64_t first_group;  // of this launch: a grid can be too large for one
  uint64_t columns;      // before bundling
  uint64_t period;       // elements after which a fill's index starts again

  Dim along;               // the innermost reduced dimension: one segment of a line
  uint64_t segment_slots;  // packs in a segment
  uint64_t slots;          // packs in a line
  uint64_t tiles;          // in a line
  uint64_t part_tiles;     // in one part of a split line
  uint32_t parts;
  uint32_t partials;       // saved states to resume from, for each line
  uint32_t stashed_tiles;  // tiles that wait in threadgroup memory for the second pass

  uint32_t mask_step;  // the mask's stride within a pack: 0 or 1
  float correction;
  uint32_t selected;  // top-k's k
  uint32_t step;      // of a search that takes several launches

  uint32_t kept_rank;
  uint32_t outer_rank;  // reduced dimensions besides `along`
  Dim dims[kMaxDims];   // the kept ones, then those, each innermost first
};
