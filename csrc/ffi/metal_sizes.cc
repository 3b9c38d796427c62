#include "csrc/ffi/metal_sizes.h"

#include <algorithm>

#include "csrc/gpu/plan/attention_tiles.h"

namespace jmo {
namespace {

// docs/metal.md works these two out. The first is how many times longer a multiply-add takes on the
// CPU. The second is how many multiply-adds save the time that it takes to wrap one byte for Metal.
constexpr double kCpuToGpuTime = 3;
constexpr double kMultiplyAddsPerByte = 7;

// Counts the matrix products that the CPU kernels compute.
int cpu_products(const AttentionProblem& problem) {
  if (problem.op == Op::kAttention) return 2;
  return problem.call["bias_gradient"] ? 7 : 5;
}

}  // namespace

uint64_t metal_size(const AttentionProblem& problem) {
  const gpu::Tuning tuning = gpu::tuning_for(gpu::Maker::kApple, {});
  const double gpu_products =
      gpu::products_for_each_pair(problem, tuning) / problem.shape.head_size;
  const double saved = (kCpuToGpuTime * cpu_products(problem) - gpu_products) / (kCpuToGpuTime - 1);
  double size = saved * problem.multiply_adds();
  for (const Argument& argument : problem.call.arguments) {
    size -= kMultiplyAddsPerByte * argument.bytes();
  }
  return static_cast<uint64_t>(std::clamp(size, 0.0, 0x1p63));
}

}  // namespace jmo
