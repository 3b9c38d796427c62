#include "csrc/cpu/families.h"
#include "csrc/cpu/reduce/operators.h"
#include "csrc/cpu/simd/assemble.h"

namespace jmo::cpu::JMO_ISA {
namespace {

// Counting and testing bools is common enough to load them directly.
template <class T>
using DirectBytes = std::conditional_t<sizeof(T) == 4, Direct<uint8_t>, Direct<>>;

// T is unsigned, which wraps to the same bits as a signed type.
template <class T>
Kernels select_total(const Request& request) {
  return request.op == Op::kSum ? reduction<WrappingSum<T>>(request, DirectBytes<T>())
                                : reduction<Prod<T>>(request, Direct<>());
}

template <class T, class Elements = Direct<>>
Kernels select_extreme(const Request& request) {
  switch (request.op) {
    case Op::kMax:
    case Op::kAny:
      return reduction<Max<T>>(request, Elements());
    case Op::kMin:
    case Op::kAll:
      return reduction<Min<T>>(request, Elements());
    case Op::kArgMax:
    case Op::kMaxWithIndex:
      return indexed_reduction<ArgMax<T>>(request, Direct<>());
    case Op::kArgMin:
    case Op::kMinWithIndex:
      return indexed_reduction<ArgMin<T>>(request, Direct<>());
    default:
      throw_no_kernel(request.op);
  }
}

}  // namespace

Kernels select_integer_reduction(const Request& request) {
  if (request.op == Op::kSum || request.op == Op::kProd) {
    const bool wide = request.output == DType::kS64 || request.output == DType::kU64;
    return wide ? select_total<uint64_t>(request) : select_total<uint32_t>(request);
  }
  if (request.output == DType::kS64) return select_extreme<int64_t>(request);
  if (request.output == DType::kU64) return select_extreme<uint64_t>(request);
  if (request.output == DType::kU32) return select_extreme<uint32_t>(request);
  if (request.output == request.input) {
    return select_extreme<int32_t, DirectBytes<int32_t>>(request);
  }
  // any and all of numbers: the maximum and minimum of their truth values.
  Kernels kernels = select_extreme<int32_t>(request);
  kernels.widen = truth(request.input);
  return kernels;
}

}  // namespace jmo::cpu::JMO_ISA
