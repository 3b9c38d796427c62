// Describes an attention call and its batch entries for the CPU kernels, and estimates its work.
#include "csrc/cpu/attention/planning.h"

namespace jmo::cpu {
namespace {

constexpr int kFewRows = 16;

// These costs count multiply-adds. The first repays waking a thread, and the second is the cost of
// reading or writing an element.
constexpr double kThreadWork = 1 << 20;
constexpr double kElementWork = 8;
constexpr int kExponentialWork = 16;  // The softmax adds this much to each score, in each product.

}  // namespace

Elements elements_of(const Argument& argument) {
  return {argument.data, argument.dtype, argument.bytes() / info(argument.dtype).bytes};
}

Attention attention_of(const AttentionProblem& problem) {
  const AttentionShape& shape = problem.shape;
  const auto array = [&](const char* name) { return elements_of(problem.call[name]); };
  const int group = shape.heads / shape.key_heads;
  return {shape,
          group,
          shape.queries * group <= kFewRows,
          kTileKeys,
          0,
          array("query"),
          array("key"),
          array("value"),
          array("bias"),
          array("mask"),
          array("output"),
          problem.call["statistics"].as<float>()};
}

Entries::Entries(const AttentionProblem& problem)
    : problem_(problem),
      scales_(problem.call["scale"].as<float>()),
      query_lengths_(problem.call["query_lengths"].as<int32_t>()),
      key_lengths_(problem.call["key_lengths"].as<int32_t>()),
      offsets_(problem.call["offsets"].as<int32_t>()) {}

Entry Entries::operator[](uint64_t index) const {
  const AttentionShape& shape = problem_.shape;
  const auto start = [&](BatchOperand operand) { return problem_.start(index, operand); };
  const auto live = [&](const int32_t* lengths, BatchOperand operand, int all) {
    return lengths ? std::clamp(lengths[start(operand)], 0, all) : all;
  };
  const int64_t offset = offsets_ ? offsets_[start(kOffsets)] : 0;
  const int64_t from = offset - shape.left, to = offset + shape.right + 1;
  const int queries = from < to ? live(query_lengths_, kQueryLengths, shape.queries) : 0;
  const int keys = live(key_lengths_, kKeyLengths, shape.keys);
  return {index, start(kBias), start(kMask), scales_[start(kScale)], queries, keys, from, to};
}

uint64_t Entries::threads(const ThreadPool& pool, int products) const {
  const AttentionShape& shape = problem_.shape;
  const uint64_t most = concurrency(pool, UINT64_MAX);
  const double rows = double(shape.queries) * shape.heads;
  const double per_step = products * (shape.head_size + kExponentialWork) / kThreadWork;
  double worth = 0;
  for (uint64_t i = 0; i < shape.batch && worth < most; ++i) {
    const double keys = length(keys_seen((*this)[i], {0, shape.queries}));
    worth += per_step * (rows * keys + kElementWork * (rows + keys * shape.key_heads));
  }
  return std::clamp<double>(worth, 1, most);
}

}  // namespace jmo::cpu
