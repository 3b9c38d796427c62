#include "csrc/cpu/families.h"
#include "csrc/cpu/reduce/operators.h"
#include "csrc/cpu/simd/assemble.h"
#include "csrc/cpu/softmax/operators.h"

namespace jmo::cpu::JMO_ISA {
namespace {

template <class T>
Kernels select_for(const Request& request) {
  const DirectFloats<T> direct;
  switch (request.op) {
    case Op::kSum:
      return reduction<Sum<T>>(request, direct);
    case Op::kProd:
      return reduction<Prod<T>>(request, direct);
    case Op::kMax:
      return reduction<Max<T>>(request, direct);
    case Op::kMin:
      return reduction<Min<T>>(request, direct);
    case Op::kMean:
      return reduction<Mean<T>>(request, direct);
    case Op::kVar:
      return reduction<Var<T>>(request, direct);
    case Op::kLogSumExp:
      return reduction<LogSumExp<T>>(request, direct);
    case Op::kArgMax:
    case Op::kMaxWithIndex:
      return indexed_reduction<ArgMax<T>>(request, direct);
    case Op::kArgMin:
    case Op::kMinWithIndex:
      return indexed_reduction<ArgMin<T>>(request, direct);
    default:
      return select_statistics(request);
  }
}

}  // namespace

Kernels select_float_reduction(const Request& request) {
  return request.output == DType::kF64 ? select_for<double>(request) : select_for<float>(request);
}

}  // namespace jmo::cpu::JMO_ISA
