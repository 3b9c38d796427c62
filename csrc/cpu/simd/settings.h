// Reads the settings of one line, which are the parameters of a fill or of sampling.
#pragma once

#include "csrc/cpu/simd/vector.h"

namespace jmo::cpu::JMO_ISA {

// The fields are numbered as in kernels/lib/fields.h.
struct Settings {
  const uint32_t* words;

  uint32_t low(int field) const { return words[2 * field]; }
  uint32_t high(int field) const { return words[2 * field + 1]; }
  uint64_t integer(int field) const { return low(field) | uint64_t{high(field)} << 32; }
  bool flag(int field) const { return low(field) != 0; }

  template <class T>
  T number(int field) const {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(low(field));
    } else {
      return bit_cast<T>(integer(field));
    }
  }
};

}  // namespace jmo::cpu::JMO_ISA
