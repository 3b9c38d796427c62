// The vectorised transposition that each instruction set exports.
#pragma once

#include <cstddef>

namespace jmo::cpu::JMO_ISA {

// Transposes a matrix of 4-byte elements, as Transpose in kernels.h describes.
bool transpose_words(const void* from, void* to, size_t height, size_t width);

}  // namespace jmo::cpu::JMO_ISA
