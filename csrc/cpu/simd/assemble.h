// Assembles the Kernels for an operator.
#pragma once

#include "csrc/cpu/simd/convert.h"
#include "csrc/cpu/simd/sweeps.h"

namespace jmo::cpu::JMO_ISA {

// The element types, besides its arithmetic type, that an operator loads straight from the input.
// Any other is widened first, as is every masked input: each one here costs compile time.
template <class... S>
struct Direct {};

template <class T>
using DirectFloats = std::conditional_t<std::is_same_v<T, float>, Direct<F16, BF16>, Direct<>>;

template <class T, class S, bool kMasked, class Build>
Kernels with_direction(const Request& request, Build build) {
  return request.rows ? build(Format<T, S, kMasked, true>())
                      : build(Format<T, S, kMasked, false>());
}

// Calls build(format) with the Format of the request's tiles.
template <class T, class Build>
Kernels with_format(const Request& request, Direct<>, Build build) {
  Kernels kernels = request.masked ? with_direction<T, T, true>(request, build)
                                   : with_direction<T, T, false>(request, build);
  constexpr DType kArithmetic = dtype_of<T>();
  kernels.widen = widening(request.input, kArithmetic);
  return kernels;
}

template <class T, class S, class... Rest, class Build>
Kernels with_format(const Request& request, Direct<S, Rest...>, Build build) {
  constexpr DType kElement = dtype_of<S>();
  const DType input = request.input == DType::kBool ? DType::kU8 : request.input;
  if (input == kElement && !request.masked && !request.widened) {
    return with_direction<T, S, false>(request, build);
  }
  return with_format<T>(request, Direct<Rest...>(), build);
}

// What every operator needs for its pass over the input, with a sweep of the caller's choice.
template <class Op, class F>
Kernels first_pass(void (*accumulate)(const Tile&, void*)) {
  Kernels kernels{};
  kernels.lanes = kLanes<typename Op::Lane>;
  kernels.state_bytes = sizeof(StateOf<Op>);
  kernels.tile_bytes = sizeof(typename F::Element);
  kernels.value_bytes = sizeof(typename Op::Lane);
  kernels.merge = merge<Op>;
  kernels.accumulate = accumulate;
  if constexpr (F::kRows) kernels.merge_lanes = merge_lanes<Op>;
  return kernels;
}

template <class Op, class F>
Kernels first_pass() {
  if constexpr (F::kRows) {
    return first_pass<Op, F>(accumulate_rows<Op, F>);
  } else {
    return first_pass<Op, F>(accumulate_columns<Op, F>);
  }
}

template <class Op, class Elements>
Kernels reduction(const Request& request, Elements direct) {
  Kernels kernels = with_format<typename Op::Lane>(
      request, direct, [](auto format) { return first_pass<Op, decltype(format)>(); });
  kernels.start = start<Op>;
  kernels.finish = finish_values<Op>;
  kernels.narrow = narrowing(request.output);
  return kernels;
}

template <class Op, class Elements>
Kernels indexed_reduction(const Request& request, Elements direct) {
  Kernels kernels = reduction<Op>(request, direct);
  kernels.finish = finish_indexed<Op>;
  return kernels;
}

}  // namespace jmo::cpu::JMO_ISA
