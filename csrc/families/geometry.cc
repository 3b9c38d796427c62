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

// No device addresses more, and products of sizes must not wrap.
void check_size(const Shape& shape) {
  double elements = 1;
  for (int64_t size : shape) elements *= size;
  if (elements <= 0x1p48) return;
  throw InvalidArgument("an array of shape " + describe(shape) + " is too large");
}

// Sets an operand's stride in each Dim, but where it broadcasts.
template <typename Stride>
void set_strides(std::vector<Dim>& dims, const Argument& operand, size_t leading,
                 Stride stride_in) {
  if (!operand) return;
  const auto fail = [&](const std::string& why) {
    throw InvalidArgument(std::string("the ") + operand.declared->name + why);
  };
  const Role role = operand.declared->role;
  if (operand.shape.size() != dims.size()) fail(" must have the input's rank");
  uint64_t stride = 1;
  for (size_t axis = dims.size() - (role == Role::kFields); axis-- > 0;) {
    const uint64_t size = operand.shape[axis];
    if (size == 1) continue;
    if (size != dims[axis].size || (role != Role::kBroadcast && axis >= leading)) {
      fail(" cannot have size " + std::to_string(size) + " along axis " + std::to_string(axis));
    }
    stride_in(dims[axis]) = stride;
    stride *= size;
  }
}

// One Dim for each axis. `leading` of them come before the first reduced one.
std::vector<Dim> strided(const Shape& shape, size_t leading, const Call& call) {
  std::vector<Dim> dims(shape.size());
  uint64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    dims[axis].size = shape[axis];
    dims[axis].stride = stride;
  }
  size_t masks = 0, line = 0;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const Role role = call.signature.operands[i].role;
    if (role == Role::kBroadcast) {
      if (masks++) throw std::logic_error("a Dim has room for one broadcast operand");
      set_strides(dims, call.arguments[i], leading, [](Dim& d) -> auto& { return d.mask_stride; });
    } else if (is_per_line(role)) {
      if (line == kLineOperands) throw std::logic_error("kLineOperands is too small");
      set_strides(dims, call.arguments[i], leading,
                  [n = line++](Dim& d) -> auto& { return d.line_strides[n]; });
    }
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
  const std::vector<Dim> dims = strided(shape, axes.empty() ? shape.size() : axes.front(), call);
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
