// Selects the CPU kernels for softmax, log_softmax and their derivatives.
#include "csrc/cpu/families.h"
#include "csrc/cpu/simd/assemble.h"
#include "csrc/cpu/softmax/in_cache.h"
#include "csrc/cpu/softmax/log_in_cache.h"
#include "csrc/cpu/softmax/operators.h"

namespace jmo::cpu::JMO_ISA {
namespace {

template <class Op, class F>
Kernels both_passes(const Request& request) {
  using FirstPass = typename Op::FirstPass;
  Kernels kernels = sharing_states<FirstPass, F>(request, first_pass<FirstPass, F>());
  kernels.start =
      kernels.merge_lanes ? start_scaled<FirstPass, true> : start_scaled<FirstPass, false>;
  kernels.finish = finish_lines<Op>;
  constexpr bool kIsSoftmax = std::is_same_v<Op, Softmax<typename F::Lane>>;
  constexpr bool kIsLog = std::is_same_v<Op, LogSoftmax<typename F::Lane>>;
  kernels.stashes = kIsSoftmax;
  if constexpr (F::kRows) {
    kernels.write = write_rows<Op, F>;
    if constexpr (kIsSoftmax) kernels.in_cache = softmax_whole_rows<F>;
    if constexpr (kIsLog) kernels.in_cache = log_softmax_whole_rows<F>;
  } else {
    kernels.write = write_columns<Op, F>;
    if constexpr (!F::kMasked && sizeof(typename F::Lane) == 4) {
      if constexpr (kIsSoftmax) kernels.in_cache = softmax_whole_columns<F>;
      if constexpr (kIsLog) kernels.in_cache = log_softmax_whole_columns<F>;
    }
  }
  return kernels;
}

template <class Op>
Kernels two_passes(const Request& request) {
  using T = typename Op::Lane;
  Kernels kernels = with_format<T, F16, BF16>(
      request, [&](auto format) { return both_passes<Op, decltype(format)>(request); });
  if (request.short_rows) kernels.in_cache = nullptr;
  if (kernels.widen) kernels.narrow = narrowing(request.output);
  return kernels;
}

template <class T>
Kernels select_for(const Request& request) {
  const Op op = request.op;
  if (op == Op::kSoftmax) return two_passes<Softmax<T>>(request);
  if (op == Op::kLogSoftmax) return two_passes<LogSoftmax<T>>(request);
  if (op == Op::kSoftmaxTangent) return two_passes<SoftmaxTangent<T>>(request);
  if (op == Op::kLogSoftmaxJvp) return two_passes<LogSoftmaxTangent<T, false>>(request);
  if (op == Op::kLogSoftmaxVjp) return two_passes<LogSoftmaxTangent<T, true>>(request);
  throw_no_kernel(op);
}

}  // namespace

Kernels select_softmax(const Request& request) {
  return request.input == DType::kF64 ? select_for<double>(request) : select_for<float>(request);
}

}  // namespace jmo::cpu::JMO_ISA
