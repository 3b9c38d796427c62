#include "csrc/families/geometry.h"

#include <algorithm>
#include <string>

namespace jmo {
namespace {

uint64_t volume(const std::vector<Dim>& dims) {
  uint64_t product = 1;
  for (const Dim& dim : dims) product *= dim.size;
  return product;
}

// No device can address more elements than this, and products of sizes must not overflow.
void check_size(const Shape& shape) {
  double elements = 1;
  for (int64_t size : shape) elements *= size;
  if (elements <= 0x1p48) return;
  throw InvalidArgument("an array of shape " + describe(shape) + " is too large");
}

// Sets an operand's stride in each Dim along which it varies. The last axis of a call's settings
// holds their words, and is no axis of the main array, so it counts as one element.
template <typename Stride>
void set_strides(std::vector<Dim>& dims, const Call& call, const Argument& operand,
                 Stride stride_in) {
  uint64_t stride = 1;
  for (size_t axis = operand.shape.size(); axis-- > 0;) {
    if (!call.axes[operand.first_axis + axis].word->broadcasts || operand.shape[axis] == 1)
      continue;
    stride_in(dims[axis]) = stride;
    stride *= operand.shape[axis];
  }
}

// Gives one Dim for each axis of the main array.
std::vector<Dim> strided(const Shape& shape, const Call& call) {
  std::vector<Dim> dims(shape.size());
  uint64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    dims[axis].size = shape[axis];
    dims[axis].stride = stride;
  }
  if (const Argument* mask = call.find("mask")) {
    set_strides(dims, call, *mask, [](Dim& d) -> auto& { return d.mask_stride; });
  }
  size_t line = 0;
  for (const Argument& argument : call.arguments) {
    if (argument.declared->role != Role::kSetting) continue;
    if (line == kLineOperands) throw std::logic_error("kLineOperands is too small");
    set_strides(dims, call, argument, [n = line++](Dim& d) -> auto& { return d.line_strides[n]; });
  }
  return dims;
}

bool continues(const Dim& outer, const Dim& inner) {
  const auto follows = [&](uint64_t stride, uint64_t step) { return stride == step * inner.size; };
  return follows(outer.stride, inner.stride) && follows(outer.mask_stride, inner.mask_stride) &&
         std::equal(outer.line_strides, std::end(outer.line_strides), inner.line_strides, follows);
}

void append(std::vector<Dim>& dims, Dim dim) {
  if (!dims.empty() && continues(dims.back(), dim)) {
    dim.size *= dims.back().size;
    dims.pop_back();
  }
  dims.push_back(dim);
}

}  // namespace

uint64_t Geometry::lines() const { return volume(kept); }
uint64_t Geometry::line_length() const { return volume(reduced); }

Geometry make_geometry(const Shape& shape, const Shape& axes, const Call& call) {
  check_size(shape);
  const std::vector<Dim> dims = strided(shape, call);
  Geometry geometry;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (shape[axis] == 1) continue;
    geometry.rows = std::binary_search(axes.begin(), axes.end(), static_cast<int64_t>(axis));
    append(geometry.rows ? geometry.reduced : geometry.kept, dims[axis]);
  }
  if (geometry.kept.empty()) geometry.kept.push_back({1, 0, 0, {}});
  if (geometry.reduced.empty()) {
    geometry.reduced.push_back({1, 1, 0, {}});
    geometry.rows = true;
  }
  return geometry;
}

}  // namespace jmo
