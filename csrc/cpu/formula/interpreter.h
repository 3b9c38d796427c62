// Runs the code of a formula. code.h explains the terms.
#pragma once

#include "csrc/cpu/formula/code.h"
#include "csrc/cpu/simd/vector.h"

namespace jmo::cpu::JMO_ISA {

// A strip has this many vectors. They take three quarters of the registers, which hides the cost of
// choosing each instruction. With the widest vectors, half of them are as good, and pad less.
inline constexpr size_t kStripVectors = kVectorBytes == 64 ? 16 : Isa::kRegisters * 3 / 4;
inline constexpr size_t kStripBytes = kStripVectors * kVectorBytes;

// Attention's strips are shorter, so that they divide a tile of keys.
inline constexpr size_t kShortStripVectors = kVectorBytes == 64 ? 8 : Isa::kRegisters / 2;

// T is float or double. Ints have the same width. A strip has kVectors vectors.
template <class T, size_t kVectors>
void interpret(const Run& run);

// Carries out an Action::kCall.
template <class T>
void call_step(const Instruction& instruction, const Run& run, size_t vectors);

}  // namespace jmo::cpu::JMO_ISA
