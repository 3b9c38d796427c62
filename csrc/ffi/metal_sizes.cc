#include "csrc/ffi/metal_sizes.h"

#include <algorithm>

#include "csrc/gpu/plan/attention_tiles.h"

namespace jmo {
namespace {

// docs/metal.md works these two out. The first is how many times longer a multiply-add takes on the
// CPU. The second is how many multiply-adds save the time that it takes to wrap one byte for Metal.
constexpr double kCpuToGpuTime = 3;
constexpr double kMultiplyAddsPerByte = 7;
// This many instructions of a formula save that time.
constexpr double kInstructionsPerByte = 4;

uint64_t less_wrapping(double size, const Call& call, double per_byte) {
  for (const Argument& argument : call.arguments) size -= per_byte * argument.bytes();
  return static_cast<uint64_t>(std::clamp(size, 0.0, 0x1p63));
}

// Counts the matrix products that the CPU kernels compute.
int cpu_products(const AttentionProblem& problem) {
  if (problem.op == Op::kAttention) return 2;
  return problem.call["bias_gradient"] ? 7 : 5;
}

}  // namespace

uint64_t metal_size(const AttentionProblem& problem) {
  const gpu::Tuning tuning = gpu::tuning_for(gpu::Maker::kApple, {});
  const AttentionShape& shape = problem.shape;
  // A pair's work is counted in products as deep as a key.
  const double on_gpu = gpu::products_for_each_pair(problem, tuning) / shape.head_size;
  const double on_cpu =
      (cpu_products(problem) * (shape.head_size + shape.value_size) / 2.0 + problem.pair_cost()) /
      shape.head_size;
  const double saved = (kCpuToGpuTime * on_cpu - on_gpu) / (kCpuToGpuTime - 1);
  return less_wrapping(saved * problem.multiply_adds(), problem.call, kMultiplyAddsPerByte);
}

uint64_t metal_size(const PairwiseProblem& problem) {
  return less_wrapping(problem.cost(), problem.call, kInstructionsPerByte);
}

}  // namespace jmo
