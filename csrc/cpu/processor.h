// What this machine's processor can do.
#pragma once

#include <optional>

#include "csrc/core/dtype.h"

namespace jmo::cpu {

// With FMA and F16C.
bool has_avx2();

// Whether XLA rounds a * b + c once in this dtype, as it does wherever there is an instruction.
bool fuses(DType dtype);

// For tests: makes fuses() give this answer for f16, f32 and f64, or with none, the true one.
void override_fusing(std::optional<bool> answer);

}  // namespace jmo::cpu
