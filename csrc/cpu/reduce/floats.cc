// Selects the CPU kernels for the reductions whose output is a float.
#include "csrc/cpu/families.h"
#include "csrc/cpu/reduce/operators.h"
#include "csrc/cpu/reduce/shortlist.h"
#include "csrc/cpu/simd/assemble.h"

namespace jmo::cpu::JMO_ISA {
namespace {

template <template <class> class Operator>
Kernels floats(const Request& request) {
  if (request.output == DType::kF64) return reduction<Operator<double>>(request);
  return reduction<Operator<float>, F16, BF16>(request);
}

template <template <class> class Operator>
Kernels extrema(const Request& request) {
  using Op = Operator<float>;
  if (request.output == DType::kF64) return reduction<Operator<double>>(request);
  return reduction<Op, F16, BF16>(request, [](auto format) {
    using F = decltype(format);
    if constexpr (kIsHalf<typename F::Element>) {
      return first_pass<Op, F>(accumulate_extrema<Op, F>);
    } else {
      return first_pass<Op, F>();
    }
  });
}

}  // namespace

Kernels select_float_reduction(const Request& request) {
  const Op op = request.op;
  if (op == Op::kSum) return floats<Sum>(request);
  if (op == Op::kProd) return floats<Prod>(request);
  if (op == Op::kMax) return extrema<Max>(request);
  if (op == Op::kMin) return extrema<Min>(request);
  if (op == Op::kMean) return floats<Mean>(request);
  if (op == Op::kVar) return floats<Var>(request);
  if (op == Op::kLogSumExp) return floats<LogSumExp>(request);
  if (op == Op::kArgMax || op == Op::kMaxWithIndex) return floats<ArgMax>(request);
  if (op == Op::kArgMin || op == Op::kMinWithIndex) return floats<ArgMin>(request);
  return select_statistics(request);  // That function throws if it has no kernel for the op either.
}

}  // namespace jmo::cpu::JMO_ISA
