// What this machine's processor can do, and the kernels for it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "csrc/core/dtype.h"
#include "csrc/cpu/kernels.h"

namespace jmo::cpu {

// The instruction sets that this processor can run, best first.
std::vector<std::string> instruction_sets();

// Makes later calls use one of them, so that tests reach each.
void use_instruction_set(const std::string& name);

// Those of the instruction set in use, which is the best to begin with.
const Selectors& selectors();

// Whether XLA rounds a * b + c once in this dtype, as it does wherever there is an instruction.
bool fuses(DType dtype);

// For tests: makes fuses() give this answer for f16, f32 and f64, or with none, the true one.
void override_fusing(std::optional<bool> answer);

}  // namespace jmo::cpu
