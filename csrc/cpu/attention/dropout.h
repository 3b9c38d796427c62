// Draws the pairs that attention's dropout keeps. Each pass draws them again, so no mask is stored.
#pragma once

#include "csrc/cpu/attention/matrix.h"

namespace jmo::cpu::JMO_ISA::attention {

// Returns the factor by which dropout multiplies the weights that it keeps, or 1 if there is none.
inline float dropout_factor(const Entry& entry) {
  return entry.dropout ? read<DropoutSettings>(entry.dropout).factor : 1;
}

// One row's draws for a tile of keys.
class Draws {
 public:
  // The tile's first key draws at `index`. A pair that is kept gets `factor`, and any other gets 0.
  Draws(const Attention& call, const Entry& entry, uint64_t index, Range keys, float factor);

  // Multiplies a row by the draws, in the vectors that hold the keys.
  void apply(float* row) const;

 private:
  const Range keys_;
  float factors_[kTileKeys];
};

}  // namespace jmo::cpu::JMO_ISA::attention
