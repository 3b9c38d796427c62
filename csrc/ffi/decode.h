#pragma once

#include "csrc/core/call.h"
#include "xla/ffi/api/ffi.h"

namespace jmo {

// Throws InvalidArgument. The call refers to the attributes.
Call decode(const Signature& signature, xla::ffi::RemainingArgs operands,
            xla::ffi::RemainingRets results, const xla::ffi::Dictionary& attributes);

}  // namespace jmo
