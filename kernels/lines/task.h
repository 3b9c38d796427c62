// Assigns each thread its share of the work, and defines the terms that kernels/lines/ uses.
//
// A line is the set of elements that give one result, such as a row. A team of C::lanes threads,
// called its lanes, shares a line and walks along it one tile at a time. In each tile, every lane
// takes C::depth packs of C::width adjacent elements. The index of a pack within its line is its
// slot. An element is live if it is in the line and no mask or length excludes it, and otherwise
// dead.
//
// C is the struct of compile-time constants, Config, that the planner writes (see
// csrc/gpu/plan/layout.cc).
#pragma once

#include "kernels/lib/collectives.h"
#include "kernels/lines/params.h"

namespace jmo {

// The buffers that a walk reads, and the memory in which it keeps its states. A family leaves null
// the pointers that it does not use.
struct Memory {
  const device uchar* input;
  const device uchar* tangent;
  const device uchar* mask;
  device uchar* workspace;
  threadgroup uchar* shared;
};

// Divides in 32 bits if it can. GPUs emulate 64-bit division slowly, and it is rarely needed.
inline ulong quotient(ulong a, ulong b) { return (a | b) >> 32 ? a / b : ulong(uint(a) / uint(b)); }

struct Offsets {
  ulong input;
  ulong mask;
  ulong line[kLineOperands];
};

inline Offsets advance(Offsets from, Dim dim, ulong steps) {
  from.input += steps * dim.stride;
  from.mask += steps * dim.mask_stride;
#pragma unroll
  for (int i = 0; i < kLineOperands; ++i) from.line[i] += steps * dim.line_strides[i];
  return from;
}

// Advances `from` to `index`, which counts in C order over `rank` dimensions from p.dims[first] on.
// The rank must be at least 1.
inline Offsets locate(Offsets from, constant Params& p, uint first, uint rank, ulong index) {
  const uint last = first + rank - 1;
#pragma unroll 1
  for (uint d = first; d < last; ++d) {
    const Dim dim = p.dims[d];
    const ulong rest = quotient(index, dim.size);
    from = advance(from, dim, index - rest * dim.size);
    index = rest;
  }
  const Dim outermost = p.dims[last];
  return advance(from, outermost, index);
}

// Metal does not promise how thread indices fall into SIMD groups, so we number the threads
// ourselves.
inline uint thread_number(uint simdgroup, uint simd_lane) { return simdgroup * 32 + simd_lane; }

// One thread's share of the work. A thread whose line does not exist touches no buffer, but it must
// still reach every shuffle and barrier. So first_tile and end_tile are the same for the whole
// group.
struct Task {
  uint tid;
  uint lane;
  ulong line;
  bool exists;
  Offsets start;
  ulong visible;  // With C::limited, only this many leading elements of the row are live.
  ulong part;
  ulong first_tile;
  ulong end_tile;
};

template <typename Walk>
inline Task assign_part(constant Params& p, ulong line_group, ulong part, uint tid) {
  using C = typename Walk::Config;
  Task task = {};
  task.tid = tid;
  task.lane = Walk::lane(tid);
  task.part = part;
  task.line = line_group * (C::threads / C::lanes) + Walk::team(tid);
  task.exists = task.line < p.lines;
  task.start = locate(task.start, p, 0, p.kept_rank, task.line);
  task.first_tile = task.part * p.part_tiles;
  task.end_tile = smaller(ulong(task.first_tile + p.part_tiles), ulong(p.tiles));
  return task;
}

template <typename Walk>
inline Task assign(constant Params& p, ulong group, uint tid) {
  const bool split = Walk::Config::resumes || Walk::Config::suspends;
  const ulong part = split ? quotient(group, p.line_groups) : 0;
  return assign_part<Walk>(p, group - part * p.line_groups, part, tid);
}

template <typename C>
inline ulong first_slot(Task task, ulong tile) {
  return tile * (C::depth * C::lanes) + task.lane;
}

// The place of a slot in a line that spans several reduced dimensions.
struct SegmentSlot {
  ulong segment;
  ulong slot;  // This counts from the start of the segment.
  Offsets start;
};

inline SegmentSlot find_segment(constant Params& p, Task task, ulong slot) {
  const ulong segment = quotient(slot, p.segment_slots);
  return {segment, slot - segment * p.segment_slots,
          locate(task.start, p, p.kept_rank, p.outer_rank, segment)};
}

}  // namespace jmo
