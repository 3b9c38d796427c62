#include "csrc/cpu/families.h"
#include "csrc/cpu/simd/assemble.h"
#include "csrc/cpu/softmax/operators.h"
#include "csrc/cpu/softmax/whole_columns.h"
#include "csrc/cpu/softmax/whole_rows.h"

namespace jmo::cpu::JMO_ISA {
namespace {

template <class Op, class F>
Kernels both_passes() {
  using FirstPass = typename Op::FirstPass;
  Kernels kernels = first_pass<FirstPass, F>();
  kernels.start = start_scaled<FirstPass, F::kRows>;
  kernels.finish = finish_lines<Op>;
  constexpr bool kIsSoftmax = std::is_same_v<Op, Softmax<typename F::Lane>>;
  if constexpr (F::kRows) {
    kernels.write = write_rows<Op, F>;
    if constexpr (kIsSoftmax) kernels.in_cache = softmax_whole_rows<F>;
  } else {
    kernels.write = write_columns<Op, F>;
    // Columns of wider types are bound by memory, and gain nothing from a saved exponential.
    if constexpr (kIsSoftmax && kIsHalf<typename F::Element>) {
      kernels.in_cache = softmax_whole_columns<F>;
    }
  }
  return kernels;
}

template <class Op>
Kernels two_passes(const Request& request) {
  using T = typename Op::Lane;
  Kernels kernels = with_format<T>(request, DirectFloats<T>(),
                                   [](auto format) { return both_passes<Op, decltype(format)>(); });
  if (kernels.widen) kernels.narrow = narrowing(request.output);
  return kernels;
}

template <class T>
Kernels select_for(const Request& request) {
  switch (request.op) {
    case Op::kSoftmax:
      return two_passes<Softmax<T>>(request);
    case Op::kLogSoftmax:
      return two_passes<LogSoftmax<T>>(request);
    case Op::kSoftmaxTangent:
      return two_passes<SoftmaxTangent<T>>(request);
    case Op::kLogSoftmaxJvp:
      return two_passes<LogSoftmaxTangent<T, false>>(request);
    case Op::kLogSoftmaxVjp:
      return two_passes<LogSoftmaxTangent<T, true>>(request);
    default:
      throw_no_kernel(request.op);
  }
}

}  // namespace

Kernels select_softmax(const Request& request) {
  return request.input == DType::kF64 ? select_for<double>(request) : select_for<float>(request);
}

}  // namespace jmo::cpu::JMO_ISA
