#pragma once

#include <algorithm>

#include "csrc/core/call.h"
#include "csrc/families/geometry.h"
#include "csrc/families/op.h"

namespace jmo {

// These give the op that a call names, and throw InvalidArgument if there is no such op.
Op op_of(const Call& call);
Op op_in(const Call& call, Family family);

// What a call computes, on whichever device. This is the part that all the families which work on
// lines share. Each adds its Signature, and whatever else it reads from the call.
struct Problem {
  // Call has checked the shapes. This checks the rest of what the kernels rely on, and throws
  // InvalidArgument.
  Problem(const Call& call, Family family);

  uint64_t bytes() const { return geometry.elements() * info(input).bytes; }
  bool has_gpu_kernel() const { return input != DType::kF64 && output != DType::kF64; }

  // The most scratch memory that a plan may take, in bytes.
  uint64_t workspace_allowance() const { return std::max<uint64_t>(bytes() / 100, kMiB); }

  const Call& call;
  const Op op;
  const Argument& main;
  const Shape axes;
  const DType input = main.dtype;  // For a fill, this is the output's dtype.
  DType output = input;            // It stays so for an op that yields only positions.
  DType index = DType::kS32;       // The positions' dtype may also be kS64.
  Geometry geometry;

 protected:
  // Checks that a reduction's result has the last axis that its op's values need, if any.
  void check_values_for_each_line() const;

 private:
  Shape line_axes(const Argument& settings) const;
  void check_dtype(const Argument& argument);
};

}  // namespace jmo
