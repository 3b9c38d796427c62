#pragma once

#include "csrc/core/dtype.h"
#include "csrc/families/op.h"
#include "csrc/cpu/kernels.h"
#include "csrc/cpu/line_kernels.h"

namespace jmo::cpu {

// All that an instruction set exports. Each throws if the op has no kernel.
struct Selectors {
  Kernels (*select_kernels)(const Request& request);
  FillKernel (*select_fill)(Op op, DType dtype);
  SampleKernel (*select_sample)(DType dtype);
};

// Compiled once, so that no instruction set has its own copy of std::string's functions.
[[noreturn]] void throw_no_kernel(Op op);

}  // namespace jmo::cpu
