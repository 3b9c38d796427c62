// Cuts a problem into groups of lines, parts of lines and tiles. The cuts decide the order of the
// arithmetic, so they depend on the problem alone, and never on the number of threads.
#pragma once

#include "csrc/families/problem.h"
#include "csrc/cpu/kernels.h"

namespace jmo::cpu {

// The sizes of a task's arrays, which are on its stack.
inline constexpr size_t kStateBytes = 20 << 10;  // the states of a group
inline constexpr size_t kStageBytes = 16 << 10;  // a copied tile
inline constexpr size_t kMaxRows = 64;           // in a group of rows
inline constexpr size_t kMaxGathered = 256;      // lines, and steps, in a rearranged tile

// Down a column one lane takes every step, so its spans are shorter.
inline constexpr uint64_t kColumnSpan = kSpan / 4;

// How elements get into a tile.
enum class Access {
  kStrided,     // they already form one, though they may need widening
  kTransposed,  // short contiguous rows become columns
  kUnzipped,    // a few adjacent columns become rows
  kGathered,    // one by one, when no dimension is long enough for vectors
};

// The arrays of a walk in tiles. A family leaves out those that it lacks.
struct Arrays {
  static inline const Argument& kNone = *new Argument;

  const Argument& mask;
  const Argument& output;  // or a reduction's values
  const Argument& positions = kNone;
  const Argument& scale = kNone;    // the first operand for each line
  const Argument& lengths = kNone;  // the second
  const Argument& tangent = kNone;
};

// Lines that go through the kernels together.
struct Group {
  uint64_t first;
  size_t lines;
};

// The positions [begin, end) of a group's lines.
struct Part {
  uint64_t begin;
  uint64_t end;
};

struct Plan {
  Kernels kernels;
  Transpose transpose_words;
  Access access;
  bool rows;      // in the tiles, which may differ from the geometry
  bool masked;    // the tiles have a mask
  bool tabled;    // tables say where their elements or their mask lie
  bool in_cache;  // kernels.in_cache does all the work

  uint64_t unit;           // the cuts are multiples of this many lanes, or of a batch of them
  uint64_t scratch_bytes;  // that a call may allocate
  uint64_t line_length;
  uint64_t tile_steps;  // at most

  uint64_t run_lines;  // groups do not cross multiples of this
  uint64_t group_lines;
  uint64_t groups_per_run;
  uint64_t groups;
  uint64_t groups_per_task;  // if lines are not split

  uint64_t part_steps;
  uint64_t parts;

  uint64_t row_batch() const { return kBatch * unit; }
  Group group(uint64_t index) const;
  Part part(uint64_t index) const;

  // The number of states with a lane for each of these lines.
  size_t states(size_t lines) const;

  // The scratch that kernels.in_cache could use.
  uint64_t stash_bytes() const;
};

Plan make_plan(const Problem& problem, const Arrays& arrays, const Selectors& selectors);

}  // namespace jmo::cpu
