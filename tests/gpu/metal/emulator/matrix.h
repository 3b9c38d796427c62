// The 8 x 8 matrices of a SIMD group. Each lane holds two adjacent elements of one row.
#pragma once

#include <array>
#include <cstdint>

#include "tests/gpu/metal/emulator/emulator.h"

namespace emulator {

using LanePair = std::array<float, 2>;

// The elements that one lane holds of each matrix in a * b + sums.
struct LaneProduct {
  LanePair a, b, sums;
};

// Returns 8 * row + column for the first of the lane's two elements.
uint32_t matrix_place(MatrixLayout layout, uint32_t lane);

void multiply_add(MatrixLayout layout, std::array<LaneProduct, kLanes>& lanes);

}  // namespace emulator
