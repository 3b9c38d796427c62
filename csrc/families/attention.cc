#include "csrc/families/attention.h"

#include <algorithm>
#include <string>

#include "csrc/families/problem.h"

namespace jmo {
namespace {

constexpr int64_t kOpen = int64_t{1} << 40;

constexpr const char* kQueries = "*batch queries heads size";
constexpr const char* kKeys = "*batch keys key_heads/heads size";
constexpr const char* kScores = "*batch? heads? queries? keys?";
constexpr const char* kPerBatch = "*batch? 1 1 1";
constexpr const char* kPairs = "*batch heads queries 2";

const Signature* declare(const char* target, const std::vector<Operand>& own) {
  std::vector<Operand> all = {{"query", Role::kInput, kQueries},
                              {"key", Role::kInput, kKeys},
                              {"value", Role::kInput, kKeys},
                              {"scale", Role::kSetting, kPerBatch, DType::kF32},
                              {"bias", Role::kInput, kScores, {}, flagged},
                              {"mask", Role::kInput, kScores, DType::kBool, flagged},
                              {"query_lengths", Role::kSetting, kPerBatch, DType::kS32, flagged},
                              {"key_lengths", Role::kSetting, kPerBatch, DType::kS32, flagged},
                              {"offsets", Role::kSetting, kPerBatch, DType::kS32, flagged}};
  all.insert(all.end(), own.begin(), own.end());
  all.push_back(kWorkspace);
  return new Signature{target, all};
}

[[noreturn]] void refuse(const Argument& argument, const std::string& why) {
  throw InvalidArgument(std::string("the ") + argument.declared->name + " " + why);
}

void expect_float(const Argument& argument) {
  if (!argument || (info(argument.dtype).kind == Kind::kFloat && argument.dtype != DType::kF64)) {
    return;
  }
  refuse(argument,
         "must be float32, bfloat16 or float16, not " + std::string(info(argument.dtype).name));
}

AttentionShape sizes_of(const Argument& query, const Argument& key) {
  constexpr int64_t kMaxLength = AttentionProblem::kMaxLength;
  const size_t rank = query.shape.size();
  for (const Argument* argument : {&query, &key}) {
    if (!argument->bytes()) refuse(*argument, "must not be empty");
  }
  const int64_t *q = &query.shape[rank - 3], *k = &key.shape[rank - 3];
  if (q[2] > AttentionProblem::kMaxHeadSize)
    refuse(query, "must have heads of at most 256 elements");
  if (q[0] * q[1] > kMaxLength) refuse(query, "must have at most 2^29 positions times heads");
  if (k[0] > kMaxLength) refuse(key, "must have at most 2^29 positions");

  AttentionShape shape = {};
  shape.queries = q[0], shape.heads = q[1], shape.head_size = q[2];
  shape.keys = k[0], shape.key_heads = k[1];
  shape.batch = 1;
  for (size_t axis = rank - 3; axis-- > 0;) {
    if (query.shape[axis] == 1) continue;
    if (shape.batch_rank == kMaxBatchAxes) refuse(query, "has too many batch axes");
    shape.batch *= shape.batch_axes[shape.batch_rank++].size = query.shape[axis];
  }
  return shape;
}

}  // namespace

const Signature& AttentionProblem::kSignature = *declare(
    "jax_metal_ops_attention",
    {{"output", Role::kResult, kQueries}, {"statistics", Role::kResult, kPairs, DType::kF32}});

const Signature& AttentionGradientProblem::kSignature = *declare(
    "jax_metal_ops_attention_gradient",
    {{"output", Role::kInput, kQueries},
     {"statistics", Role::kInput, kPairs, DType::kF32},
     {"cotangent", Role::kInput, kQueries},
     {"residual_cotangent", Role::kInput, "*batch heads queries 1", DType::kF32, flagged_if_known},
     {"query_gradient", Role::kResult, kQueries},
     {"key_gradient", Role::kResult, kKeys},
     {"value_gradient", Role::kResult, kKeys},
     {"query_sums", Role::kResult, kPairs, DType::kF32},
     {"bias_gradient", Role::kResult, "*batch? heads? queries? keys", {}, flagged}});

AttentionProblem::AttentionProblem(const Call& call, Family family)
    : call(call),
      op(op_in(call, family)),
      dtype(call["query"].dtype),
      exact(call.attribute<bool>("exact") && dtype == DType::kF32),
      shape(sizes_of(call["query"], call["key"])) {
  expect_float(call["query"]);
  expect_float(call["bias"]);
  shape.left = std::clamp(call.attribute<int64_t>("left"), -kOpen, kOpen);
  shape.right = std::clamp(call.attribute<int64_t>("right"), -kOpen, kOpen);
  // No sum of f16 values overflows an f32, and weights that are rounded to f16 would vanish.
  while (dtype != DType::kF16 && 1 << shape.headroom < shape.keys) ++shape.headroom;
  for (const Argument& argument : call.arguments) {
    const std::string_view axes = argument.declared->axes.text;
    if (axes == kQueries || axes == kKeys) argument.expect(dtype);
  }
  shape.bias = note_strides(call["bias"], kBias);
  shape.mask = note_strides(call["mask"], kMask);
  note_strides(call["scale"], kScale);
  note_strides(call["query_lengths"], kQueryLengths);
  note_strides(call["key_lengths"], kKeyLengths);
  note_strides(call["offsets"], kOffsets);
}

ScoreStrides AttentionProblem::note_strides(const Argument& argument, BatchOperand operand) {
  if (!argument) return {};
  const size_t rank = argument.shape.size() - 3;
  uint64_t last[3] = {}, volume = 1;
  BatchAxis* batch_axis = shape.batch_axes;
  for (size_t axis = rank + 3; axis-- > 0; volume *= argument.shape[axis]) {
    const uint64_t stride = argument.shape[axis] == 1 ? 0 : volume;
    if (axis >= rank) {
      last[axis - rank] = stride;
    } else if (call.main().shape[axis] > 1) {
      batch_axis++->strides[operand] = stride;
    }
  }
  return {last[0], last[1], last[2]};
}

uint64_t AttentionProblem::start(uint64_t entry, BatchOperand operand) const {
  uint64_t start = 0;
  for (int i = 0; i < shape.batch_rank; entry /= shape.batch_axes[i++].size) {
    start += entry % shape.batch_axes[i].size * shape.batch_axes[i].strides[operand];
  }
  return start;
}

double AttentionProblem::multiply_adds() const {
  // This counts the keys that the middle query sees. If the call has an offset, it assumes that the
  // last query stands at the last key.
  const int64_t keys = shape.keys;
  const int64_t middle = call["offsets"] ? keys - (shape.queries + 1) / 2 : shape.queries / 2;
  const int64_t seen = std::clamp<int64_t>(middle + shape.right + 1, 0, keys) -
                       std::clamp<int64_t>(middle - shape.left, 0, keys);
  return double(std::max<int64_t>(seen, 1)) * bytes() / info(dtype).bytes;
}

AttentionGradientProblem::AttentionGradientProblem(const Call& call)
    : AttentionProblem(call, Family::kAttentionGradient) {
  shape.has_residual_cotangent = bool(call["residual_cotangent"]);
  const Argument& gradient = call["bias_gradient"];
  expect_float(gradient);
  shape.bias_gradient = note_strides(gradient, kBiasGradient);
}

}  // namespace jmo
