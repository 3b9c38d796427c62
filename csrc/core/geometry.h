#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/params.h"

namespace jmo {

using Shape = std::vector<int64_t>;

// As Python shows it.
std::string describe(const Shape& shape);

// A row-major array seen as lines: one line for each index into the kept dimensions, running over
// the reduced ones. Dimensions of size 1 are dropped, and neighbours are merged where every operand
// steps through them evenly. Both lists are outermost first, and neither is ever empty.
struct Geometry {
  std::vector<Dim> kept;
  std::vector<Dim> reduced;

  // Whether reduced.back() is the contiguous dimension. If not, kept.back() is, and lines are
  // columns. Either way that dimension's mask stride is 0 or 1.
  bool rows = true;

  uint64_t lines() const;
  uint64_t line_length() const;
  uint64_t elements() const { return lines() * line_length(); }
};

// The shapes of the operands that broadcast against the input, where present.
struct SideShapes {
  std::optional<Shape> mask;
  std::optional<Shape> scale;     // has size 1 from the first reduced axis on
  std::optional<Shape> lengths;   // only when the last axis alone is reduced, and has size 1 there
  std::optional<Shape> settings;  // as the scale, with 1 in place of the size of the fields' axis
};

// Throws InvalidArgument unless the axes ascend within the rank, the side shapes fit, and a device
// could address the array.
Geometry make_geometry(const Shape& shape, const Shape& axes, const SideShapes& sides);

}  // namespace jmo
