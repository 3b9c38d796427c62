// Operands name their axes, as in an einsum. The checks of a call's shapes follow from the names,
// and so do batching and sharding in the Python package.
//
// A pattern is a list of words, such as "*batch queries heads size". Axes that have the same name
// have the same size in all the operands and results of a call.
//
//   name         One axis.
//   *name        A group of any number of axes. Every pattern starts with one, which is where vmap
//                puts its axis.
//   name?        The axis, or each axis of the group, may also have size 1, and then broadcasts.
//   name=1       The axis, or each axis of the group, has size 1.
//   name/other   One axis whose size divides that of `other`. Devices split the two alike.
//   2            One axis of that size.
//
// A family that works along the axes in its `axes` attribute has three more groups. They are parts
// of the call's main array: *kept has the other axes, *outer has those before the first of `axes`,
// and *inner has all the rest.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace jmo {

using Shape = std::vector<int64_t>;

// Writes a shape as Python does.
std::string describe(const Shape& shape);

// One axis of one array, as its pattern describes it.
struct Axis {
  std::string_view name = {};     // This is empty if the pattern gives a number.
  int place = -1;                 // The axis's index within its group, or -1 if it is in none.
  int64_t fixed_size = -1;        // The size that the pattern demands, or -1.
  bool broadcasts = false;        // It may have size 1 in place of the name's size.
  std::string_view divides = {};  // The name of the axis whose size is a multiple of this one's.

  bool same_as(const Axis& other) const { return name == other.name && place == other.place; }
  std::string label() const;  // For example "heads", or "batch.0".
};

using Axes = std::vector<Axis>;

// An array whose axes are to be named or checked.
struct Patterned {
  std::string_view name;  // Errors use it.
  std::string_view pattern;
  const Shape& shape;
};

// Names each axis of each array, which needs only their ranks. The first array is the main one, and
// `along` lists the axes of it that the call works along. The result refers to the patterns' text.
// Throws InvalidArgument if a rank does not fit.
std::vector<Axes> name_axes(const std::vector<Patterned>& arrays, const Shape& along);

// Throws InvalidArgument unless every size agrees with the names.
void check_sizes(const std::vector<Patterned>& arrays, const std::vector<Axes>& axes);

}  // namespace jmo
