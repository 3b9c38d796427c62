// The code that the CPU's fills share. Each fill is a struct template over the element type, with
// one function, fill(piece). An element's value depends on its index and its settings, and never on
// how the output was cut into pieces.
#pragma once

#include "csrc/cpu/kernels.h"
#include "csrc/cpu/simd/elements.h"

namespace jmo::cpu::JMO_ISA {

// The type in which arithmetic on the floating-point element type S is done.
template <class S>
using Arithmetic = std::conditional_t<kIsHalf<S>, float, S>;

// Writes `count` elements. vector_at(i) gives the elements from i on, and is called in order.
template <class S, class VectorAt>
void write_elements(S* target, size_t count, VectorAt vector_at) {
  constexpr size_t kWidth = kLanes<LaneOf<decltype(vector_at(0))>>;
  size_t i = 0;
  for (; i + kWidth <= count; i += kWidth) store(target + i, vector_at(i));
  if (i < count) store_up_to(target + i, vector_at(i), count - i);
}

template <template <class> class Fill>
FillKernel for_float(DType dtype) {
  if (dtype == DType::kF16) return Fill<F16>::fill;
  if (dtype == DType::kBF16) return Fill<BF16>::fill;
  return dtype == DType::kF32 ? Fill<float>::fill : Fill<double>::fill;
}

// Selects the kernel of a fill that treats every dtype as the unsigned integer of the same width.
template <template <class> class Fill>
FillKernel for_width(DType dtype) {
  const size_t bytes = kDTypes[static_cast<size_t>(dtype)].bytes;
  if (bytes == 1) return Fill<uint8_t>::fill;
  if (bytes == 2) return Fill<uint16_t>::fill;
  return bytes == 4 ? Fill<uint32_t>::fill : Fill<uint64_t>::fill;
}

}  // namespace jmo::cpu::JMO_ISA
