// Turns a formula into code for the CPU's interpreter.
#pragma once

#include <vector>

#include "csrc/cpu/formula/code.h"
#include "csrc/formula/program.h"

namespace jmo::cpu {

// Says that a value of the formula is to be folded into a state. If the action is kAddToState, the
// value may have two factors.
struct Fold {
  Action action;
  Factors value;
  uint32_t state;
};

struct Code {
  std::vector<Instruction> instructions;
  std::vector<Source> sources;
  size_t frame_bytes;
};

// The inputs of `point_group` are the fields of the points, and all other inputs become strips.
// Floats take a whole word, even if the program has narrower ones.
Code schedule(const Program& program, const std::vector<Fold>& folds, int point_group,
              size_t strip_bytes);

}  // namespace jmo::cpu
