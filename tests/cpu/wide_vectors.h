// Stands in for csrc/cpu/isa/baseline.h, with vectors wider than any instruction set has yet.
#pragma once

#include "csrc/cpu/isa/portable.h"

namespace jmo::cpu::baseline {

struct Isa : Portable<Isa, 64> {};

}  // namespace jmo::cpu::baseline
