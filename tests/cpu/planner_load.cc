// Plans the same random problems on several threads at once, for the sanitizers to watch. No array
// exists, so the shapes can be huge. It prints how many plans took each strategy.
#include <algorithm>
#include <cstdio>
#include <future>
#include <map>
#include <random>
#include <stdexcept>
#include <string>

#include "csrc/core/error.h"
#include "csrc/plan/planner.h"
#include "csrc/plan/source.h"

namespace jmo {
namespace {

constexpr int kMostElementBits = 40;

class Problems {
 public:
  // Throws InvalidArgument where the dtypes that it picked do not suit the op.
  Problem next() {
    Problem problem;
    problem.op = static_cast<Op>(below(std::size(kOps)));
    const OpInfo& op = info(problem.op);
    problem.input = dtype();
    problem.output = !op.reduces() || coin() ? problem.input : coin() ? DType::kF32 : dtype();
    problem.index = coin() ? DType::kS32 : DType::kS64;
    problem.fused = coin();
    if (problem.op == Op::kFull && coin()) problem.byte = below(256);

    const Shape shape = this->shape();
    const int64_t rank = shape.size();
    const int64_t counted = op.family == Family::kSample ? rank - 1 : below(rank);
    Shape axes;
    for (int64_t axis = 0; axis < rank; ++axis) {
      if (op.fields ? axis >= counted : coin()) axes.push_back(axis);
    }
    const int64_t leading = axes.empty() ? rank : axes.front();
    SideShapes sides;
    if (op.fields) {
      sides.settings = side(shape, rank - 1);
      sides.settings->back() = 2 * op.fields;
    } else {
      if (coin()) sides.mask = side(shape, rank);
      if (!op.reduces() && coin()) sides.scale = side(shape, leading);
      if (!op.reduces() && leading == rank - 1 && coin()) sides.lengths = side(shape, leading);
    }
    set_shapes(problem, shape, axes, sides);
    check_dtypes(problem);
    return problem;
  }

  Placement placement() { return {below(4) > 0, coin() ? UINT64_MAX : below(1ull << below(24))}; }
  bool coin() { return below(2); }

 private:
  uint64_t below(uint64_t limit) { return random_() % limit; }
  DType dtype() { return static_cast<DType>(below(std::size(kDTypes))); }

  // Sizes of every magnitude, many of them at or beside a power of two.
  Shape shape() {
    Shape sizes(1 + below(below(8) ? 3 : 12));
    int bits_left = 1 + below(kMostElementBits);
    for (int64_t& size : sizes) {
      const int bits = &size == &sizes.back() ? bits_left : below(bits_left + 1);
      bits_left -= bits;
      const int64_t power = int64_t{1} << bits;
      size = coin() ? 1 + below(power) : power + (bits > 2 ? below(3) - 1 : 0);
    }
    for (size_t i = 1; i < sizes.size(); ++i) std::swap(sizes[i], sizes[below(i + 1)]);
    return sizes;
  }

  Shape side(Shape shape, int64_t varying) {
    for (int64_t axis = 0; axis < static_cast<int64_t>(shape.size()); ++axis) {
      if (axis >= varying || coin()) shape[axis] = 1;
    }
    return shape;
  }

  std::mt19937_64 random_;
};

void check(const Plan& plan, const Tuning& tuning, const Placement& placement) {
  const auto require = [&](bool holds, const char* what) {
    if (!holds) throw std::logic_error(std::string(plan.strategy) + " plan: " + what);
  };
  require(plan.launches.empty() == plan.byte.has_value(), "needs launches or a byte, not both");
  require(plan.workspace_bytes <= placement.workspace_bytes, "too much workspace");
  for (const Launch& launch : plan.launches) {
    const uint64_t threads = launch.kernel.threads;
    require(threads > 0 && threads <= tuning.max_threads, "a group's threads");
    require(launch.groups > 0 && launch.groups * threads <= tuning.max_grid_threads, "the grid");
    require(launch.shared_bytes <= tuning.shared_bytes, "too much threadgroup memory");
  }
}

struct Outcome {
  std::map<std::string, uint64_t> strategies;
  size_t digest = 0;
};

Outcome plan_problems(int count) {
  Problems problems;
  Outcome outcome;
  for (int i = 0; i < count; ++i) {
    if (i % 64 == 0) override_tuning({});  // writes the tables while other threads read them
    Problem problem;
    try {
      problem = problems.next();
    } catch (const InvalidArgument&) {
      continue;
    }
    if (!has_gpu_kernel(problem)) continue;
    const Gpu gpu = problems.coin() ? Gpu::kApple : Gpu::kNvidia;
    const Tuning tuning = tuning_for(gpu);
    const Placement placement = problems.placement();
    const Plan plan = make_plan(problem, tuning, placement);
    check(plan, tuning, placement);
    ++outcome.strategies[std::string(plan.strategy)];
    if (plan.byte) continue;
    const Launch& last = plan.launches.back();
    const std::string text = i % 64 ? kernel_name(last.kernel) : kernel_source(last.kernel, gpu);
    outcome.digest = 31 * outcome.digest + std::hash<std::string>()(text) + last.groups;
  }
  return outcome;
}

}  // namespace
}  // namespace jmo

// Takes the number of threads, and of problems.
int main(int argc, char** argv) {
  if (argc != 3) return 2;
  std::vector<std::future<jmo::Outcome>> others(std::stoi(argv[1]) - 1);
  const int count = std::stoi(argv[2]);
  for (auto& other : others) other = std::async(std::launch::async, jmo::plan_problems, count);
  const jmo::Outcome outcome = jmo::plan_problems(count);
  for (auto& other : others) {
    if (other.get().digest != outcome.digest) throw std::logic_error("two threads' plans differ");
  }
  for (const auto& [strategy, plans] : outcome.strategies) {
    std::printf("%s %s\n", strategy.c_str(), std::to_string(plans).c_str());
  }
}
