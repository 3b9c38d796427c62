#pragma once

#include <vector>

#include "csrc/ffi/work.h"
#include "xla/ffi/api/c_api.h"

namespace jmo {

// A kernel family's FFI target, with its handlers for XLA.
struct Target {
  const Signature& signature;
  Work (*check)(const Call& call);  // It throws InvalidArgument if the call is malformed.
  XLA_FFI_Handler* host;
  XLA_FFI_Handler* cuda_initialize;
  XLA_FFI_Handler* cuda_execute;
};

std::vector<Target> targets();

}  // namespace jmo
