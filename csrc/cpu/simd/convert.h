// Selects the conversions for the dtypes that the kernels do not load or store themselves.
#pragma once

#include "csrc/cpu/kernels.h"

namespace jmo::cpu::JMO_ISA {

// Returns the conversion from an input's dtype to an arithmetic type, or null if the bits stay the
// same.
Convert widening(DType from, DType to);

// Returns the conversion from any dtype to int32 that gives 0 for zero, and 1 for anything else.
Convert truth(DType from);

// Returns the conversion from an arithmetic type to an output's dtype, or null if the bits stay the
// same. Integers saturate, which turns the identity of a max or a min into that of the narrow type.
Convert narrowing(DType to);

}  // namespace jmo::cpu::JMO_ISA
