#include "csrc/core/problem.h"

#include <algorithm>
#include <string>

#include "csrc/core/error.h"

namespace jmo {
namespace {

bool yields(Yields rule, DType input, DType output) {
  const DTypeInfo& in = info(input);
  const DTypeInfo& out = info(output);
  const DType floating = in.bytes == 8 ? DType::kF64 : DType::kF32;
  const bool as_float = output == floating || (in.kind == Kind::kFloat && output == input);
  switch (rule) {
    case Yields::kSame:
    case Yields::kNothing:
      return output == input;
    case Yields::kWide:
      return output == floating;
    case Yields::kBool:
      return output == DType::kBool;
    case Yields::kFloat:
      return as_float;
    case Yields::kTotal:
      if (in.kind == Kind::kFloat) return as_float;
      return out.kind == (in.kind == Kind::kUnsigned ? Kind::kUnsigned : Kind::kSigned) &&
             out.bytes >= std::max<size_t>(in.bytes, 4);
  }
  return false;
}

// What the rule asks for, or null if the kind meets it.
const char* unmet(Takes rule, Kind kind) {
  const bool integer = kind == Kind::kSigned || kind == Kind::kUnsigned;
  switch (rule) {
    case Takes::kAny:
      return kind != Kind::kNibbles ? nullptr : "a whole-byte";
    case Takes::kNumbers:
      return integer || kind == Kind::kFloat ? nullptr : "a numeric";
    case Takes::kIntegers:
      return integer ? nullptr : "an integer";
    case Takes::kFloats:
      return kind == Kind::kFloat ? nullptr : "a floating-point";
    case Takes::kNibbles:
      return kind == Kind::kNibbles ? nullptr : "a 4-bit";
  }
  return nullptr;
}

// Counts a fill of nibbles in bytes. Its lines are contiguous, so they have one dimension.
void pair_up(Problem& problem) {
  Geometry& geometry = problem.geometry;
  if (geometry.line_length() % 2 != 0 && geometry.lines() > 1) {
    throw InvalidArgument("several lines of 4-bit elements must each have an even length");
  }
  geometry.reduced.back().size = (geometry.reduced.back().size + 1) / 2;
  for (Dim& dim : geometry.kept) dim.stride /= 2;
  problem.period = (problem.period + 1) / 2;
}

template <typename Enum, typename Info, size_t N>
Enum find_named(const Info (&table)[N], std::string_view name, const char* what) {
  for (size_t i = 0; i < N; ++i) {
    if (table[i].name == name) return static_cast<Enum>(i);
  }
  throw InvalidArgument(std::string("unknown ") + what + " '" + std::string(name) + "'");
}

}  // namespace

Op op_named(std::string_view name) { return find_named<Op>(kOps, name, "op"); }
DType dtype_named(std::string_view name) { return find_named<DType>(kDTypes, name, "dtype"); }

void set_shapes(Problem& problem, const Shape& shape, const Shape& axes, SideShapes sides) {
  const OpInfo& op = info(problem.op);
  problem.has_mask = sides.mask.has_value();
  problem.has_scale = sides.scale.has_value();
  problem.has_lengths = sides.lengths.has_value();
  if (!op.fields) {
    problem.geometry = make_geometry(shape, axes, sides);
    return;
  }

  const auto rank = static_cast<int64_t>(shape.size());
  if (axes.empty() || axes.back() != rank - 1 ||
      axes.front() + static_cast<int64_t>(axes.size()) != rank ||
      (op.family == Family::kSample && axes.size() > 1)) {
    throw InvalidArgument(std::string(op.name) + " needs the last axis, and no gap before it");
  }
  problem.period = make_geometry(shape, axes, {}).line_length();
  if (!sides.settings || sides.settings->size() != shape.size() ||
      sides.settings->back() != static_cast<int64_t>(2 * op.fields)) {
    throw InvalidArgument("the settings must have the array's rank, and a last axis of " +
                          std::to_string(2 * op.fields));
  }
  sides.settings->back() = 1;
  const auto varying = std::find_if(axes.rbegin(), axes.rend(),
                                    [&](int64_t axis) { return (*sides.settings)[axis] != 1; });
  problem.geometry = make_geometry(shape, Shape(varying.base(), axes.end()), sides);
  if (op.takes == Takes::kNibbles) pair_up(problem);
}

void check_dtypes(const Problem& problem) {
  const OpInfo& op = info(problem.op);
  const std::string name(op.name);
  const std::string input(info(problem.input).name);
  if (const char* kind = unmet(op.takes, info(problem.input).kind)) {
    throw InvalidArgument(name + " needs " + kind + (op.inputs ? " input" : " output") + ", not " +
                          input);
  }
  if (op.family == Family::kSample &&
      (problem.input == DType::kF64 || problem.index != DType::kS32)) {
    throw InvalidArgument("sample takes at most 32-bit floats, and gives int32");
  }
  if (!yields(op.yields, problem.input, problem.output)) {
    throw InvalidArgument(name + " of " + input + " cannot yield " +
                          std::string(info(problem.output).name));
  }
  if (!op.indexed || problem.index == DType::kS64) return;
  if (problem.index != DType::kS32) throw InvalidArgument("positions must be int32 or int64");
  if (problem.geometry.line_length() > uint64_t{1} << 31) {
    throw InvalidArgument("the positions along the reduced axes do not fit int32");
  }
}

}  // namespace jmo
