#pragma once

#include <vector>

#include "csrc/ffi/work.h"
#include "xla/ffi/api/c_api.h"

namespace jmo {

struct Target {
  const Signature& signature;
  // Throws InvalidArgument if the call is amiss, and else calls `use`.
  void (*check)(const Call& call, const std::function<void(const Work&)>& use);
  XLA_FFI_Handler* host;
  XLA_FFI_Handler* cuda_initialize;
  XLA_FFI_Handler* cuda_execute;
};

std::vector<Target> targets();

}  // namespace jmo
