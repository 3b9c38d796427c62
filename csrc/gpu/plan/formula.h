// Writes a formula as MSL.
#pragma once

#include <string>

#include "csrc/formula/program.h"

namespace jmo::gpu {

// Returns the text of a struct with this name. Its function `at` takes an array of words for each
// group of inputs, and the tables. It gives two factors for each of `values`, of which the second
// may be 1. All that comes from the program is numbers, so a user's text never reaches a compiler.
// kernels/formula/steps.h explains `is_near`.
std::string formula_text(const std::string& name, const Program& program,
                         const std::vector<Factors>& values, bool is_near = false);

}  // namespace jmo::gpu
