// Turns an index into the kept or the reduced dimensions into an offset into each operand.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/lines/params.h"

namespace jmo::cpu {

// Each offset counts the entries of its own operand.
struct Offsets {
  uint64_t input = 0;
  uint64_t mask = 0;
  uint64_t line[kLineOperands] = {};

  // Unsigned arithmetic wraps, so a negated count steps backwards.
  void advance(const Dim& dim, uint64_t count) {
    input += count * dim.stride;
    mask += count * dim.mask_stride;
    for (int i = 0; i < kLineOperands; ++i) line[i] += count * dim.line_strides[i];
  }
};

// Returns the offsets of `index`, which counts in C order over `dims`.
inline Offsets locate(const std::vector<Dim>& dims, uint64_t index) {
  Offsets offsets;
  for (size_t axis = dims.size() - 1; axis > 0; index /= dims[axis--].size) {
    offsets.advance(dims[axis], index % dims[axis].size);
  }
  offsets.advance(dims[0], index);
  return offsets;
}

// Calls visit(i, locate(dims, first + i)) for each i below `count`. The loop divides only when it
// leaves the two innermost dimensions.
template <class Visit>
void for_each_offset(const std::vector<Dim>& dims, uint64_t first, size_t count, Visit visit) {
  const Dim inner = dims.back();
  const Dim outer = dims.size() > 1 ? dims[dims.size() - 2] : Dim{1, 0, 0, {}};
  for (size_t i = 0; i < count;) {
    uint64_t column = (first + i) % inner.size;
    const uint64_t row = (first + i) / inner.size % outer.size;
    const size_t stop = i + std::min<uint64_t>(count - i, (outer.size - row) * inner.size - column);
    Offsets offsets = locate(dims, first + i);
    for (; i < stop; ++i) {
      visit(i, offsets);
      offsets.advance(inner, 1);
      if (++column < inner.size) continue;
      column = 0;
      offsets.advance(inner, -inner.size);
      offsets.advance(outer, 1);
    }
  }
}

}  // namespace jmo::cpu
