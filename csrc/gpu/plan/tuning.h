#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "csrc/gpu/launch.h"

namespace jmo::gpu {

// All that a planner knows besides its problem. Thread counts are powers of two, from 32 to 1024.
struct Tuning {
  // Where the call's buffers lie.
  bool aligned = true;                    // all that hold packs start at a multiple of 16 bytes
  uint64_t workspace_bytes = UINT64_MAX;  // a plan makes do with any amount

  // Limits.
  uint64_t max_threads;       // in a group
  uint64_t max_grid_threads;  // in a launch
  uint64_t shared_bytes;      // threadgroup memory for one group
  uint64_t byte_fill_unit;    // the device's own fill takes multiples of this many bytes
  uint64_t byte_fill_limit;   // and is used up to this many

  // Packs.
  uint64_t ragged_from;   // full packs in a row from which they beat narrower, exact ones
  uint64_t framed_from;   // and from which a softmax aligns them to cache lines
  uint64_t column_width;  // most columns in a pack: each needs a state of its own
  uint64_t bundle_bytes;  // the alignment that bundling gives to the rows of a walk down columns
  uint64_t bundle_from;   // input bytes from which that pays for a softmax
  uint64_t depth;         // 16-byte loads that a thread has in flight
  uint64_t stream_depth;  // the same for a streamed softmax

  // Threads in a group.
  uint64_t threads;           // unless a line needs more, up to:
  uint64_t resident_threads;  // for a softmax that holds its lines in registers
  uint64_t stream_threads;    // for one that streams them
  uint64_t part_threads;      // for one that splits them
  uint64_t reduce_threads;    // for a reduction

  // Teams. More lanes shorten a thread's walk, but cost more to combine.
  uint64_t softmax_lanes;    // the fewest for a row; fewer would fragment its stores
  uint64_t reduce_lanes;     // the fewest for a row that takes several tiles
  uint64_t row_tiles;        // a thread's walk in a reduction of rows that fill their tiles
  uint64_t edged_row_tiles;  // of rows that do not
  uint64_t column_tiles;     // of columns
  uint64_t stream_bytes;     // a thread's walk in a streamed softmax
  uint64_t stash_bytes;      // of those, how many may wait in threadgroup memory
  uint64_t column_bytes;     // contiguous bytes that a group reads at each step down its columns
  uint64_t held_bytes;       // the same where a softmax keeps its columns on the chip

  // Splitting.
  uint64_t busy_groups;   // a softmax with fewer groups than this is split
  uint64_t busy_threads;  // as many as the device runs at once
  uint64_t split_from;    // tiles in a line from which a second launch pays

  // Fills.
  uint64_t fill_tiles;     // a thread's walk where memory binds, if there is enough work
  uint64_t busy_tiles;     // and where arithmetic does
  uint64_t busy_elements;  // in one of those tiles
};

enum class Maker { kApple, kNvidia };

Tuning tuning_for(Maker maker, const Limits& limits);

// Replaces fields, by name, in every later tuning_for(). It is how tests reach each strategy with
// small arrays, and how the tables are tuned. An empty map restores the tables.
void override_tuning(const std::map<std::string, uint64_t>& fields);

}  // namespace jmo::gpu
