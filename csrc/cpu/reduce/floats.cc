#include "csrc/cpu/families.h"
#include "csrc/cpu/reduce/operators.h"
#include "csrc/cpu/simd/assemble.h"

namespace jmo::cpu::JMO_ISA {
namespace {

template <template <class> class Operator>
Kernels floats(const Request& request) {
  if (request.output == DType::kF64) return reduction<Operator<double>>(request);
  return reduction<Operator<float>, F16, BF16>(request);
}

}  // namespace

Kernels select_float_reduction(const Request& request) {
  const Op op = request.op;
  if (op == Op::kSum) return floats<Sum>(request);
  if (op == Op::kProd) return floats<Prod>(request);
  if (op == Op::kMax) return floats<Max>(request);
  if (op == Op::kMin) return floats<Min>(request);
  if (op == Op::kMean) return floats<Mean>(request);
  if (op == Op::kVar) return floats<Var>(request);
  if (op == Op::kLogSumExp) return floats<LogSumExp>(request);
  if (op == Op::kArgMax || op == Op::kMaxWithIndex) return floats<ArgMax>(request);
  if (op == Op::kArgMin || op == Op::kMinWithIndex) return floats<ArgMin>(request);
  return select_statistics(request);  // which throws for an op that it lacks too
}

}  // namespace jmo::cpu::JMO_ISA
