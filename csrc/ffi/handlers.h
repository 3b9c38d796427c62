#pragma once

#include <vector>

#include "csrc/ffi/work.h"
#include "xla/ffi/api/c_api.h"

namespace jmo {

struct Target {
  const Signature& signature;
  Work (*check)(const Call& call);  // throws InvalidArgument if the call is amiss
  XLA_FFI_Handler* host;
  XLA_FFI_Handler* cuda_initialize;
  XLA_FFI_Handler* cuda_execute;
};

std::vector<Target> targets();

}  // namespace jmo
