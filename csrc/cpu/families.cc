// Gathers the kernels of all the families into the one table that an instruction set exports.
#include "csrc/cpu/families.h"

#include "csrc/cpu/attention/matrix.h"
#include "csrc/cpu/attention/passes.h"
#include "csrc/cpu/formula/interpreter.h"
#include "csrc/cpu/simd/transpose.h"
#include "csrc/cpu/simd/vector.h"

namespace jmo::cpu::JMO_ISA {

static Kernels select_kernels(const Request& request) {
  if (kOps[static_cast<size_t>(request.op)].family != Family::kReduce) {
    return select_softmax(request);
  }
  // The output's dtype decides the arithmetic. For an op that yields only positions,
  // `request.output` is the dtype of the input.
  const bool floats = kDTypes[static_cast<size_t>(request.output)].kind == Kind::kFloat;
  return floats ? select_float_reduction(request) : select_integer_reduction(request);
}

static constexpr AttentionKernels kAttention = {kShortStripVectors * kVectorBytes,
                                                attention::pitch_for,
                                                attention::scratch_bytes,
                                                attention::state_bytes,
                                                attention::find_spans,
                                                attention::attend,
                                                attention::finish,
                                                attention::gradient_scratch_bytes,
                                                attention::start_queries,
                                                attention::add_terms,
                                                attention::write_queries,
                                                attention::write_keys,
                                                attention::add_score_gradient,
                                                attention::write_row};

static constexpr PairKernels kPairwise = {kStripBytes, pairwise::run, pairwise::merge,
                                          pairwise::write};

extern constexpr Selectors kSelectors = {kLanes<float>, select_kernels, select_fill,
                                         select_sample, top_k,          kAttention,
                                         kPairwise,     transpose_words};

}  // namespace jmo::cpu::JMO_ISA
