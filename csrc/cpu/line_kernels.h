// The seam, like kernels.h, for the ops that take settings. Their lines are contiguous, so they
// need no plan and no tiles.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jmo::cpu {

// Adjacent elements of one line of a fill. Their indices all have the same high word.
struct Piece {
  const uint32_t* settings;
  uint64_t index;  // of the first
  size_t count;
  void* output;
  const void* input;   // or null
  size_t readable;     // elements from `input` on that a load may touch
  bool fused = false;  // as in the Problem
};

// How many indices from this one on have its high word.
static constexpr uint64_t until_carry(uint64_t index) { return (~index & UINT32_MAX) + 1; }

// The logits of one draw.
struct Row {
  const uint32_t* settings;
  const void* input;
  size_t length;
};

struct Drawn {
  float peak;
  float cutoff;
  int32_t position;
};

using FillKernel = void (*)(const Piece& piece);
using SampleKernel = Drawn (*)(const Row& row);

}  // namespace jmo::cpu
