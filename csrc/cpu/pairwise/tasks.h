// The interface between the plan of a pairwise reduction and its kernels, as plain data.
#pragma once

#include "csrc/cpu/formula/code.h"
#include "csrc/families/op.h"

namespace jmo::cpu {

// One value that an op gives for a row, or for a part of a row. It has room for the widest words.
struct Finding {
  uint64_t value;  // These are the bits of a sum, a max, or top-k's key.
  uint64_t extra;  // This is a position, or the bits of a sum of exponentials.
};

// What all the tasks of a call share.
struct Pairs {
  Op op;
  bool is_wide;  // Words have 64 bits.
  bool gives_floats;
  bool rounds_floats;  // The values are f32, although the words are wide.
  size_t results;
  size_t findings;  // There are this many for each row and result.

  // If this is set, each lane takes a row, and the columns are the interpreter's points. Otherwise
  // each lane takes a column, and the rows are its points.
  bool rows_in_lanes;
  int lane_group;
  size_t row_bytes, column_bytes;

  const Instruction* code;
  size_t code_size;
  const Source* sources;
  size_t source_count;
  size_t frame_bytes;
  size_t state_bytes;  // The states of one result take this much.

  void* values;
  int32_t* positions;
};

// Some rows against some columns.
struct PairTask {
  const char *rows, *columns, *tables;
  size_t row_count;  // If the rows are in the lanes, they fit one strip.
  size_t column_count;
  size_t first_column;  // This is the position of the task's first column.
  size_t block;         // The columns are taken in blocks of this many, in steps of `block_step`.
  size_t block_step;

  char* scratch;      // It holds the frame, and then the states.
  Finding* findings;  // The task writes these, for each of its rows and results.
};

struct PairKernels {
  size_t strip_bytes;
  void (*run)(const Pairs& pairs, const PairTask& task);
  // Merges the findings of later columns into these. There are `lines` rows and results in all.
  void (*merge)(const Pairs& pairs, Finding* findings, const Finding* later, size_t lines);
  void (*write)(const Pairs& pairs, const Finding* findings, size_t first_line, size_t lines);
};

}  // namespace jmo::cpu
