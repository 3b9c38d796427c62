#pragma once

#include "csrc/core/call.h"
#include "xla/ffi/api/ffi.h"

namespace jmo {

// Reads XLA's arguments as a Call, or throws InvalidArgument. The call refers to `attributes`, so
// it must not outlive them.
Call decode(const Signature& signature, xla::ffi::RemainingArgs operands,
            xla::ffi::RemainingRets results, const xla::ffi::Dictionary& attributes);

}  // namespace jmo
