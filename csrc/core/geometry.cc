#include "csrc/core/geometry.h"

#include <algorithm>
#include <string>

#include "csrc/core/error.h"

namespace jmo {
namespace {

uint64_t volume(const std::vector<Dim>& dims) {
  uint64_t product = 1;
  for (const Dim& dim : dims) product *= dim.size;
  return product;
}

// No device addresses more, and products of sizes must not wrap.
void check_size(const Shape& shape) {
  double elements = 1;
  for (int64_t size : shape) elements *= size;
  if (elements <= 0x1p48) return;
  throw InvalidArgument("an array of shape " + describe(shape) + " is too large");
}

// An operand's strides over `shape`, zero where it broadcasts. It may vary along the first
// `varying` axes only.
std::vector<uint64_t> strides(const std::string& name, const std::optional<Shape>& operand,
                              const Shape& shape, size_t varying) {
  std::vector<uint64_t> result(shape.size(), 0);
  if (!operand) return result;
  if (operand->size() != shape.size()) throw InvalidArgument(name + " must have the input's rank");
  uint64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t size = (*operand)[axis];
    if (size == 1) continue;
    if (size != shape[axis] || axis >= varying) {
      throw InvalidArgument(name + " cannot have size " + std::to_string(size) + " along axis " +
                            std::to_string(axis));
    }
    result[axis] = stride;
    stride *= size;
  }
  return result;
}

bool continues(const Dim& outer, const Dim& inner) {
  return outer.stride == inner.stride * inner.size &&
         outer.mask_stride == inner.mask_stride * inner.size &&
         outer.scale_stride == inner.scale_stride * inner.size &&
         outer.lengths_stride == inner.lengths_stride * inner.size &&
         outer.settings_stride == inner.settings_stride * inner.size;
}

void append(std::vector<Dim>& dims, Dim dim) {
  if (!dims.empty() && continues(dims.back(), dim)) {
    dim.size *= dims.back().size;
    dims.pop_back();
  }
  dims.push_back(dim);
}

}  // namespace

std::string describe(const Shape& shape) {
  std::string sizes;
  for (int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return "(" + sizes + ")";
}

uint64_t Geometry::lines() const { return volume(kept); }
uint64_t Geometry::line_length() const { return volume(reduced); }

Geometry make_geometry(const Shape& shape, const Shape& axes, const SideShapes& sides) {
  check_size(shape);
  const size_t rank = shape.size();
  int64_t previous = -1;
  for (int64_t axis : axes) {
    if (axis <= previous || axis >= static_cast<int64_t>(rank)) {
      throw InvalidArgument("axes must ascend without repeats and lie within the input's rank");
    }
    previous = axis;
  }
  const size_t leading = axes.empty() ? rank : axes.front();
  if (sides.lengths && leading + 1 != rank) {
    throw InvalidArgument("lengths need the last axis to be the only one reduced");
  }
  const auto input = strides("the input", shape, shape, rank);
  const auto mask = strides("the mask", sides.mask, shape, rank);
  const auto scale = strides("the scale", sides.scale, shape, leading);
  const auto lengths = strides("lengths", sides.lengths, shape, leading);
  const auto settings = strides("the settings", sides.settings, shape, leading);

  Geometry geometry;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 1) continue;
    geometry.rows = std::binary_search(axes.begin(), axes.end(), static_cast<int64_t>(axis));
    append(geometry.rows ? geometry.reduced : geometry.kept,
           {static_cast<uint64_t>(shape[axis]), input[axis], mask[axis], scale[axis], lengths[axis],
            settings[axis]});
  }
  if (geometry.kept.empty()) geometry.kept.push_back({1, 0, 0, 0, 0, 0});
  if (geometry.reduced.empty()) {
    geometry.reduced.push_back({1, 1, 0, 0, 0, 0});
    geometry.rows = true;
  }
  return geometry;
}

}  // namespace jmo
