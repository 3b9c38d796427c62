#pragma once

#include <cstdint>
#include <vector>

#include "csrc/core/call.h"
#include "kernels/lines/params.h"

namespace jmo {

inline uint64_t ceil_div(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

// A row-major array seen as lines: one line for each index into the kept dimensions, running over
// the reduced ones. Dimensions of size 1 are dropped, and neighbours are merged where every operand
// steps through them evenly. Both lists are outermost first, and neither is ever empty.
struct Geometry {
  std::vector<Dim> kept;
  std::vector<Dim> reduced;

  // This says that reduced.back() is the contiguous dimension. If not, kept.back() is, and lines
  // are columns. Either way that dimension's mask stride is 0 or 1.
  bool rows = true;

  const Dim& contiguous() const { return (rows ? reduced : kept).back(); }
  uint64_t lines() const;
  uint64_t line_length() const;
  uint64_t elements() const { return lines() * line_length(); }
};

// The call's mask and settings give the other strides. Throws InvalidArgument if the array is too
// large for any device to address.
Geometry make_geometry(const Shape& shape, const Shape& ascending_axes, const Call& call);

}  // namespace jmo
