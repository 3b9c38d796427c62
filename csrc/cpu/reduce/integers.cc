// Selects the CPU kernels for the reductions whose output is an integer or a bool.
#include "csrc/cpu/families.h"
#include "csrc/cpu/reduce/operators.h"
#include "csrc/cpu/simd/assemble.h"

namespace jmo::cpu::JMO_ISA {
namespace {

// Sums and products use unsigned lanes, which wrap to the same bits as signed ones.
template <template <class> class Operator, class... Direct>
Kernels wrapping(const Request& request) {
  const bool wide = request.output == DType::kS64 || request.output == DType::kU64;
  return wide ? reduction<Operator<uint64_t>>(request)
              : reduction<Operator<uint32_t>, Direct...>(request);
}

// Extrema use lanes that keep the order of the elements.
template <template <class> class Operator, class... Direct>
Kernels ordered(const Request& request) {
  if (request.output == DType::kS64) return reduction<Operator<int64_t>>(request);
  if (request.output == DType::kU64) return reduction<Operator<uint64_t>>(request);
  if (request.output == DType::kU32) return reduction<Operator<uint32_t>>(request);
  return reduction<Operator<int32_t>, Direct...>(request);
}

// The ops `any` and `all` use lanes that hold 0 for a zero element, and 1 for any other.
template <template <class> class Operator>
Kernels truths(const Request& request) {
  if (request.input == DType::kBool) return reduction<Operator<int32_t>, uint8_t>(request);
  Kernels kernels = reduction<Operator<int32_t>>(request);
  kernels.widen = truth(request.input);
  return kernels;
}

}  // namespace

// Counting and testing bools is common enough that these kernels load bytes without a widening
// copy.
Kernels select_integer_reduction(const Request& request) {
  const Op op = request.op;
  if (op == Op::kSum) return wrapping<WrappingSum, uint8_t>(request);
  if (op == Op::kProd) return wrapping<Prod>(request);
  if (op == Op::kMax) return ordered<Max, uint8_t>(request);
  if (op == Op::kMin) return ordered<Min, uint8_t>(request);
  if (op == Op::kAny) return truths<Max>(request);
  if (op == Op::kAll) return truths<Min>(request);
  if (op == Op::kArgMax || op == Op::kMaxWithIndex) return ordered<ArgMax>(request);
  if (op == Op::kArgMin || op == Op::kMinWithIndex) return ordered<ArgMin>(request);
  throw_no_kernel(op);
}

}  // namespace jmo::cpu::JMO_ISA
