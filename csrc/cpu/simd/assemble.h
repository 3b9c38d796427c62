// Builds the table of functions, Kernels, for an operator and a request.
#pragma once

#include "csrc/cpu/simd/convert.h"
#include "csrc/cpu/simd/short_rows.h"
#include "csrc/cpu/simd/sweeps.h"

namespace jmo::cpu::JMO_ISA {

template <class T, class S, class Mask, class Build>
Kernels with_direction(const Request& request, Build build) {
  return request.rows ? build(Format<T, S, Mask, true>()) : build(Format<T, S, Mask, false>());
}

// Calls build(format) for tiles that hold the input after it has been widened to T.
template <class T, class Mask, class Build>
Kernels widened(const Request& request, Build build) {
  Kernels kernels = with_direction<T, T, Mask>(request, build);
  constexpr DType kArithmetic = dtype_of<T>();
  kernels.widen = widening(request.input, kArithmetic);
  return kernels;
}

// Calls build(format) with the Format of the request's tiles. With 32-bit lanes, the element types
// S and Rest are loaded straight from the input. Any other type is first widened to T, and so is
// every masked input, because each direct format costs compile time.
template <class T, class S = T, class... Rest, class Build>
Kernels with_format(const Request& request, Build build) {
  if constexpr (sizeof(S) < sizeof(T) && sizeof(T) == 4) {
    constexpr DType kElement = dtype_of<S>();
    const DType input = request.input == DType::kBool ? DType::kU8 : request.input;
    const bool direct = input == kElement && !request.masked && !request.widened;
    return direct ? with_direction<T, S, void>(request, build)
                  : with_format<T, Rest...>(request, build);
  }
  return request.masked ? widened<T, uint8_t>(request, build) : widened<T, void>(request, build);
}

// Returns the functions that every operator needs for its pass over the input. The caller may
// choose the sweep.
template <class Op, class F>
Kernels first_pass(void (*sweep)(const Tile&, void*) = accumulate<Op, F>) {
  Kernels kernels{};
  kernels.lanes = kLanes<typename Op::Lane>;
  kernels.state_bytes = sizeof(StateOf<Op>);
  kernels.tile_bytes = sizeof(typename F::Element);
  kernels.value_bytes = sizeof(typename Op::Lane);
  kernels.merge = merge<Op>;
  kernels.accumulate = sweep;
  if constexpr (F::kRows) kernels.merge_lanes = merge_lanes<Op>;
  return kernels;
}

// If the request is for short rows, makes the kernels give each row a lane, as they do each column.
template <class Op, class F>
Kernels sharing_states(const Request& request, Kernels kernels) {
  if constexpr (F::kRows && !F::kMasked) {
    if (request.short_rows) {
      kernels.accumulate = accumulate_short_rows<Op, F>;
      kernels.merge_lanes = nullptr;
    }
  }
  return kernels;
}

// This is true for an operator that also yields positions.
template <class Op, class = void>
inline constexpr bool kIndexed = false;
template <class Op>
inline constexpr bool kIndexed<Op, std::void_t<decltype(&Op::template position<int32_t>)>> = true;

// Returns the kernels of a reduction, whose first pass comes from build(format).
template <class Op, class... Direct, class Build>
Kernels reduction(const Request& request, Build build) {
  Kernels kernels = with_format<typename Op::Lane, Direct...>(request, [&](auto format) {
    if constexpr (kIndexed<Op>) {
      return build(format);
    } else {
      return sharing_states<Op, decltype(format)>(request, build(format));
    }
  });
  kernels.start = start<Op>;
  kernels.finish = finish_values<Op>;
  if constexpr (kIndexed<Op>) kernels.finish = finish_indexed<Op>;
  kernels.narrow = narrowing(request.output);
  return kernels;
}

template <class Op, class... Direct>
Kernels reduction(const Request& request) {
  return reduction<Op, Direct...>(request,
                                  [](auto format) { return first_pass<Op, decltype(format)>(); });
}

}  // namespace jmo::cpu::JMO_ISA
