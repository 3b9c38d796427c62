// Replaces csrc/cpu/isa/baseline.h, to give the kernels AVX-512's width on any x86-64 processor.
#pragma once

#include "csrc/cpu/isa/portable.h"

namespace jmo::cpu::baseline {

struct Isa : Portable<Isa, 64> {};

}  // namespace jmo::cpu::baseline
