// Reports what this machine's processor can do, and gives the kernels for it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "csrc/core/dtype.h"
#include "csrc/cpu/kernels.h"

namespace jmo::cpu {

// Returns the names of the instruction sets that this processor can run, best first.
std::vector<std::string> instruction_sets();

// Makes later calls use the named instruction set, so that tests can reach each one.
void use_instruction_set(const std::string& name);

// Returns the kernels of the instruction set in use, which is the best one unless it was changed.
const Selectors& selectors();

// Returns whether XLA rounds a * b + c only once in this dtype. It does so wherever the processor
// has an instruction for that.
bool fuses(DType dtype);

// Makes fuses() give this answer for f16, f32 and f64, for tests. An empty answer restores the true
// one.
void override_fusing(std::optional<bool> answer);

}  // namespace jmo::cpu
