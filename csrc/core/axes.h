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
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace jmo {

using Shape = std::vector<int64_t>;

// Writes a shape as Python does.
std::string describe(const Shape& shape);

// Throws InvalidArgument unless these are ascending axes of an array of that rank.
void check_axes(const Shape& axes, size_t rank);

// One word of a pattern.
struct Word {
  std::string_view name = {};     // It is empty if the word is a number.
  std::string_view divides = {};  // The name of the axis whose size is a multiple of this one's.
  int64_t fixed_size = -1;        // The size that the word demands, or -1.
  bool is_group = false;
  bool broadcasts = false;
};

// A parsed pattern. It refers to its text.
struct Pattern {
  Pattern(std::string_view text);
  Pattern(const char* text) : Pattern(std::string_view(text)) {}

  std::string_view text;
  std::vector<Word> words;
};

// One axis of one array.
struct Axis {
  const Word* word;  // The word of the array's pattern that stands for this axis.
  int64_t size;
  int first;  // The index of the first axis in the call that has the same name.
  int place;  // Its index within the group that named it, or -1 if it has a name of its own.
};

// The axes of all of a call's arrays, in the order in which the arrays are added. Every call builds
// one, so it allocates little. It refers to the patterns, names and shapes that it is given.
class NamedAxes {
 public:
  NamedAxes() = default;
  // `along` gives the axes that the call works along. `add` calls it only if a pattern needs them.
  // The two counts are those to reserve memory for.
  NamedAxes(std::function<Shape()> along, size_t arrays, size_t axes);

  // Names an array's axes, which needs only its rank, and returns the index of the first. The main
  // array must come first. Throws InvalidArgument if the rank does not fit.
  size_t add(std::string_view name, const Pattern& pattern, const Shape& shape);

  // Throws InvalidArgument unless every size agrees with the names.
  void check_sizes() const;

  const Axis& operator[](size_t index) const { return axes_[index]; }
  std::string label(size_t index) const;  // For example "heads", or "batch.0".

 private:
  struct Added {
    std::string_view name, pattern;
    const Shape& shape;
  };

  template <typename Visit>
  bool for_each_member(std::string_view group, Visit visit);
  int find(std::string_view name) const;
  int64_t size_of(int first) const;
  [[noreturn]] static void refuse(const Added& array, const std::string& why);

  std::function<Shape()> read_along_;
  std::optional<Shape> along_;
  std::vector<Added> arrays_;
  std::vector<Axis> axes_;
  std::vector<std::string_view> groups_;  // A group can have no axes, so `axes_` may not show it.
};

}  // namespace jmo
