#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>

#include "csrc/core/dtype.h"
#include "csrc/core/geometry.h"
#include "csrc/core/op.h"

namespace jmo {

// What one call computes, whichever device runs it.
struct Problem {
  Op op = Op::kSoftmax;
  DType input = DType::kF32;   // the output's, for a fill
  DType output = DType::kF32;  // the input's, for an op that yields only positions
  DType index = DType::kS32;   // kS32 or kS64
  Geometry geometry;
  bool has_mask = false;
  bool has_scale = false;
  bool has_lengths = false;
  double correction = 0;  // var divides by the count less this

  // For fills. An element's index is its line's `first` plus its offset in the array, modulo this.
  uint64_t period = 1;
  std::optional<uint8_t> byte;  // every byte of the result, if the caller knows that all are alike
  bool fused = false;           // uniform does not round its product, where XLA would not
};

// Sets the geometry, and what else follows from the shapes. Throws InvalidArgument if they do not
// suit the op. A fill's lines are the part of `axes` along which its settings do not vary.
void set_shapes(Problem& problem, const Shape& shape, const Shape& axes, SideShapes sides);

// Each throws InvalidArgument for a name that it does not know.
Op op_named(std::string_view name);
DType dtype_named(std::string_view name);

// Throws InvalidArgument unless the op takes these dtypes and every position fits `index`.
void check_dtypes(const Problem& problem);

// A call's buffers, in the order of the kernels' parameters.
enum Slot : size_t {
  kInput,      // for softmax_tangent, the result of the softmax
  kTangent,    // the input's shape and dtype
  kMask,       // bytes: nonzero keeps the element
  kScale,      // f64 for f64 input, else f32
  kLengths,    // s32: a row keeps this many leading elements, clamped to the row
  kSettings,   // pairs of u32, low word first, in the order of kernels/fields.h
  kOutput,     // the input's shape, or a reduction's values for each line
  kIndex,      // one position per line
  kWorkspace,  // partial results; only CUDA takes it from XLA
  kSlotCount,
};

struct Buffer {
  void* data = nullptr;
  size_t bytes = 0;  // zero if the call has no such buffer
};

using Buffers = std::array<Buffer, kSlotCount>;

}  // namespace jmo
