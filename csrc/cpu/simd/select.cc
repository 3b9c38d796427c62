#include "csrc/cpu/simd/select.h"

namespace jmo::cpu::JMO_ISA {

Kernels select_kernels(const Request& request) {
  if (kOps[static_cast<size_t>(request.op)].family != Family::kReduce) {
    return select_softmax(request);
  }
  if (request.op == Op::kStatistics || request.op == Op::kStatisticsWithGap) {
    return select_statistics(request);
  }
  // The output's dtype decides the arithmetic: an op that yields only positions has its input's.
  if (kDTypes[static_cast<size_t>(request.output)].kind == Kind::kFloat) {
    return select_float_reduction(request);
  }
  return select_integer_reduction(request);
}

}  // namespace jmo::cpu::JMO_ISA
