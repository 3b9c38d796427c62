// Plans the same random problems on several threads at once, for the sanitizers to watch. No array
// exists, so the shapes can be huge. It prints how many plans took each strategy.
#include <algorithm>
#include <cstdio>
#include <future>
#include <map>
#include <random>
#include <stdexcept>
#include <string>

#include "csrc/gpu/plan/planners.h"
#include "csrc/gpu/source.h"

namespace jmo::gpu {
namespace {

constexpr int kMostElementBits = 40;

class Problems {
 public:
  // Throws InvalidArgument where what it picked does not suit the op.
  Call next(const OpInfo& op, const Signature& signature) {
    if (op.family == Family::kPairwise) return pairwise(op, signature);
    const Array main = {dtype(), shape()};
    const int64_t rank = main.shape.size();
    const int64_t counted = op.reduces() ? rank - 1 : below(rank);
    Shape axes, kept;
    for (int64_t axis = 0; axis < rank; ++axis) {
      const bool reduced = op.fields || op.family == Family::kTopK ? axis >= counted : coin();
      (reduced ? axes : kept).push_back(reduced ? axis : main.shape[axis]);
    }
    const int64_t leading = axes.empty() ? rank : axes.front();
    const int64_t byte = op.name == "full" && coin() ? below(256) : -1;
    std::map<std::string, Attribute> attributes = {
        {"op", op.name}, {"axes", axes}, {"correction", 0.0}, {"byte", byte}};
    Shape selected = main.shape;
    selected.back() = 1 + below(std::min(selected.back(), int64_t{1} << below(16)));
    std::vector<Array> operands, results;
    for (const Operand& operand : signature.operands) {
      const std::string_view name = operand.name;
      const DType type = operand.dtype.value_or(DType::kF32);
      if (operand.present == flagged) {
        const bool there = coin() && (name != "lengths" || leading == rank - 1);
        attributes["has_" + std::string(operand.name)] = there;
        if (there) operands.push_back({type, side(main.shape, name == "mask" ? rank : leading)});
      } else if (operand.role == Role::kInput && op.inputs) {
        operands.push_back(main);
      } else if (name == "settings") {
        operands.push_back({type, side(main.shape, rank - 1)});
        operands.back().shape.back() = 2 * op.fields;
      } else if (name == "output") {
        results.push_back(main);
      } else if (operand.axes.text == "*rows k") {
        results.push_back({operand.dtype.value_or(main.dtype), selected});
      } else if (name == "values" && op.yields != Yields::kNothing) {
        results.push_back({coin() ? main.dtype : coin() ? DType::kF32 : dtype(), kept});
        if (op.values > 1) results.back().shape.push_back(op.values);
      } else if (name == "positions" && op.indexed) {
        results.push_back({coin() ? DType::kS32 : DType::kS64, kept});
      }
    }
    results.emplace_back();
    Call call(signature, attributes_in(attributes), operands, results);
    if (coin()) call.fuses = [](DType) { return true; };
    return call;
  }

  const OpInfo& op() { return kOps[below(std::size(kOps))]; }

  Tuning tuning() {
    Tuning tuning = tuning_for(coin() ? Maker::kApple : Maker::kNvidia, {});
    tuning.aligned = below(4) > 0;
    if (coin()) tuning.workspace_bytes = below(1ull << below(24));
    return tuning;
  }

 private:
  bool coin() { return below(2); }
  uint64_t below(uint64_t limit) { return random_() % limit; }
  DType dtype() { return static_cast<DType>(below(std::size(kDTypes))); }

  int64_t up_to_bits(int bits) { return 1 + below(uint64_t{1} << below(bits + 1)); }

  // Draws a valid formula. It starts with an input of each type, so every step finds its operands.
  Shape formula(int64_t int_bits, bool floats, int64_t results, int64_t fields) {
    Shape steps, of_type[2];
    for (int64_t i = 0, count = 2 + up_to_bits(below(16) ? 5 : 11); i < count; ++i) {
      const int64_t code = i < 2 ? int64_t(Step::kFloatInput) + i : below(std::size(kSteps));
      Statement s = {Step(code), {}};
      for (size_t k = 0; k < s.operand_count(); ++k) {
        const Shape& earlier = of_type[info(s.step).operands[k] == 'f'];
        s.arguments[k] = earlier[below(earlier.size())];
      }
      if (s.is_constant()) s.arguments[0] = s.is_float() ? random_() : int32_t(random_());
      // The ints and the floats lie apart, as they must if the floats are narrower than a word.
      if (s.is_input()) s.arguments = {s.is_float(), int64_t(below(fields)), 0};
      if (s.is_read()) s.arguments = {s.arguments[0], 1000 * s.is_float(), up_to_bits(9)};
      of_type[s.is_float()].push_back(i);
      steps.push_back(code);
      steps.insert(steps.end(), s.arguments.begin(), s.arguments.end());
    }
    Shape encoded = {int_bits, 32, results};
    while (results--) encoded.push_back(of_type[floats][below(of_type[floats].size())]);
    encoded.insert(encoded.end(), steps.begin(), steps.end());
    return encoded;
  }

  void mutate(Shape& encoded) {
    constexpr int64_t kEdges[] = {-1, 256, INT32_MAX, int64_t{1} << 56, INT64_MIN, INT64_MAX};
    int64_t& number = encoded[below(encoded.size())];
    number = coin() ? below(64) : kEdges[below(std::size(kEdges))];
    if (!below(8)) encoded.resize(below(encoded.size()));
  }

  Call pairwise(const OpInfo& op, const Signature& signature) {
    const bool is_wide = !below(4), floats = below(4);
    const int64_t results = up_to_bits(below(8) ? 2 : 8), fields = up_to_bits(8);
    Shape encoded = formula(is_wide ? 64 : 32, floats, results, fields);
    const int64_t slots = op.name == "pairwise_top_k" ? up_to_bits(7) : op.values;
    // A plan for Metal grows with the arithmetic, so a long formula gets fewer pairs.
    int bits = 34;
    for (int64_t cost = encoded.size() + results * slots; cost > 16; cost /= 2) --bits;
    const int column_bits = below(std::min(bits, 31) + 1);
    const int64_t entries = up_to_bits(2), columns = up_to_bits(column_bits);
    const int64_t rows = up_to_bits(bits - column_bits);
    while (!below(3) && !encoded.empty()) mutate(encoded);

    const DType word = is_wide ? DType::kU64 : DType::kU32;
    const DType value = floats ? DType::kF32 : is_wide ? DType::kS64 : DType::kS32;
    const std::vector<Array> operands = {{word, {coin() ? entries : 1, rows, fields}},
                                         {word, {coin() ? entries : 1, columns, fields}},
                                         {word, {coin() ? entries : 1, 2000}}};
    std::vector<Array> written = {{value, {entries, rows, results, slots}}};
    if (op.indexed) written.push_back({DType::kS32, written[0].shape});
    written.emplace_back();
    return {signature, attributes_in({{"op", op.name}, {"formula", encoded}}), operands, written};
  }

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

void check(const Plan& plan, const Tuning& tuning) {
  const auto require = [&](bool holds, const char* what) {
    if (!holds) throw std::logic_error(std::string(plan.strategy) + " plan: " + what);
  };
  require(plan.launches.empty() == plan.byte.has_value(), "needs launches or a byte, not both");
  require(plan.workspace_bytes <= tuning.workspace_bytes, "too much workspace");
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
    const OpInfo& op = problems.op();
    const Tuning tuning = problems.tuning();
    Plan plan;
    int number = 0;
    for_each_family([&](auto family) {
      using P = typename decltype(family)::Problem;
      if (number++ != static_cast<int>(op.family)) return;
      try {
        const Call call = problems.next(op, P::kSignature);
        if (const P problem(call); problem.has_gpu_kernel()) plan = gpu::plan(problem, tuning);
      } catch (const InvalidArgument&) {
      }
    });
    if (plan.strategy.empty()) continue;
    check(plan, tuning);
    ++outcome.strategies[std::string(plan.strategy)];
    if (plan.byte) continue;
    const Launch& last = plan.launches.back();
    const std::string text = i % 64    ? last.kernel.key()
                             : i % 128 ? metal_source(last.kernel)
                                       : cuda_source(last.kernel);
    outcome.digest = 31 * outcome.digest + std::hash<std::string>()(text) + last.groups;
  }
  return outcome;
}

}  // namespace
}  // namespace jmo::gpu

// Takes the number of threads, and of problems.
int main(int argc, char** argv) {
  if (argc != 3) return 2;
  std::vector<std::future<jmo::gpu::Outcome>> others(std::stoi(argv[1]) - 1);
  const int count = std::stoi(argv[2]);
  for (auto& other : others) other = std::async(std::launch::async, jmo::gpu::plan_problems, count);
  const jmo::gpu::Outcome outcome = jmo::gpu::plan_problems(count);
  for (auto& other : others) {
    if (other.get().digest != outcome.digest) throw std::logic_error("two threads' plans differ");
  }
  for (const auto& [strategy, plans] : outcome.strategies) {
    std::printf("%s %s\n", strategy.c_str(), std::to_string(plans).c_str());
  }
}
