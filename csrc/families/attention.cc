#include "csrc/families/attention.h"

#include <algorithm>
#include <string>

#include "csrc/families/problem.h"

namespace jmo {
namespace {

constexpr int64_t kOpen = int64_t{1} << 40;

constexpr const char* kQueries = "*batch queries heads size";
constexpr const char* kKeys = "*batch keys key_heads/heads size";
constexpr const char* kValues = "*batch keys key_heads/heads value_size";
constexpr const char* kOutputs = "*batch queries heads value_size";
constexpr const char* kScores = "*batch? heads? queries? keys?";
constexpr const char* kPerBatch = "*batch? 1 1 1";
constexpr const char* kPairs = "*batch heads queries 2";

static_assert(sizeof(DropoutSettings) == 5 * sizeof(uint32_t));
constexpr uint64_t kThreefryCost = 75;

Operand setting(const char* name, const char* axes, DType dtype) {
  return {name, Role::kSetting, axes, dtype, flagged_if_known};
}

const Signature* declare(const char* target, const std::vector<Operand>& own) {
  std::vector<Operand> all = {
      {"query", Role::kInput, kQueries},
      {"key", Role::kInput, kKeys},
      {"value", Role::kInput, kValues},
      {"scale", Role::kSetting, kPerBatch, DType::kF32},
      {"bias", Role::kInput, kScores, {}, flagged},
      {"mask", Role::kInput, kScores, DType::kBool, flagged},
      {"query_lengths", Role::kSetting, kPerBatch, DType::kS32, flagged},
      {"key_lengths", Role::kSetting, kPerBatch, DType::kS32, flagged},
      {"offsets", Role::kSetting, kPerBatch, DType::kS32, flagged},
      setting("sinks", "*batch? heads? 1 1", DType::kF32),
      setting("dropout", "*batch? 1 1 5", DType::kU32),
      setting("dropout_starts", "*batch? heads? 1 2", DType::kU32),
      setting("query_floats", "*batch? heads? queries? query_floats", DType::kF32),
      setting("query_ints", "*batch? heads? queries? query_ints", DType::kS32),
      setting("key_floats", "*batch? 1 keys? key_floats", DType::kF32),
      setting("key_ints", "*batch? 1 keys? key_ints", DType::kS32),
      setting("float_tables", "*batch? heads? 1 float_words", DType::kF32),
      setting("int_tables", "*batch? heads? 1 int_words", DType::kS32)};
  all.insert(all.end(), own.begin(), own.end());
  all.push_back(kWorkspace);
  return new Signature{target, all};
}

[[noreturn]] void refuse(const Argument& argument, const std::string& why) {
  throw InvalidArgument("the " + std::string(argument.declared->name) + " " + why);
}

void expect_float(const Argument& argument) {
  if (!argument || (info(argument.dtype).kind == Kind::kFloat && argument.dtype != DType::kF64)) {
    return;
  }
  refuse(argument,
         "must be float32, bfloat16 or float16, not " + std::string(info(argument.dtype).name));
}

int64_t width_of(const Argument& argument) { return argument ? argument.shape.back() : 0; }

AttentionShape sizes_of(const Call& call) {
  constexpr int64_t kMaxLength = AttentionProblem::kMaxLength;
  const Argument &query = call["query"], &key = call["key"], &value = call["value"];
  const size_t rank = query.shape.size();
  for (const Argument* argument : {&query, &key, &value}) {
    if (!argument->bytes()) refuse(*argument, "must not be empty");
    if (width_of(*argument) > AttentionProblem::kMaxHeadSize)
      refuse(*argument, "must have heads of at most 256 elements");
  }
  const int64_t *q = &query.shape[rank - 3], *k = &key.shape[rank - 3];
  if (q[0] * q[1] > kMaxLength) refuse(query, "must have at most 2^29 positions times heads");
  if (k[0] > kMaxLength) refuse(key, "must have at most 2^29 positions");

  AttentionShape shape = {};
  shape.queries = q[0], shape.heads = q[1], shape.head_size = q[2];
  shape.keys = k[0], shape.key_heads = k[1], shape.value_size = width_of(value);
  shape.batch = 1;
  for (size_t axis = rank - 3; axis-- > 0;) {
    if (query.shape[axis] == 1) continue;
    if (shape.batch_rank == kMaxBatchAxes) refuse(query, "has too many batch axes");
    shape.batch *= shape.batch_sizes[shape.batch_rank++] = query.shape[axis];
  }
  return shape;
}

AttentionProblem::FieldCounts count_fields(const Argument& floats, const Argument& ints) {
  if (width_of(floats) + width_of(ints) > AttentionProblem::kMaxFields) {
    refuse(floats, "and the " + std::string(ints.declared->name) + " must have at most " +
                       std::to_string(AttentionProblem::kMaxFields) + " fields in all");
  }
  return {int(width_of(floats)), int(width_of(ints))};
}

int dropout_bits_of(const Call& call) {
  if (bool(call["dropout"]) != bool(call["dropout_starts"])) {
    refuse(call["dropout"], "and the dropout_starts must come together");
  }
  const int64_t bits = call["dropout"] ? call.attribute<int64_t>("dropout_bits") : 0;
  if (call["dropout"] && bits != 32 && bits != 64)
    refuse(call["dropout"], "must draw 32 or 64 bits");
  return bits;
}

void expect_results(const std::optional<Program>& function, bool are_floats, size_t count) {
  if (!function || (function->gives_floats() == are_floats && function->results.size() == count))
    return;
  throw InvalidArgument(are_floats
                            ? "the score_function must give " + std::to_string(count) + " floats"
                            : "the mask_function must give one int");
}

}  // namespace

const Signature& AttentionProblem::kSignature = *declare(
    "jax_metal_ops_attention",
    {{"output", Role::kResult, kOutputs}, {"statistics", Role::kResult, kPairs, DType::kF32}});

const Signature& AttentionGradientProblem::kSignature = *declare(
    "jax_metal_ops_attention_gradient",
    {{"output", Role::kInput, kOutputs},
     {"statistics", Role::kInput, kPairs, DType::kF32},
     {"cotangent", Role::kInput, kOutputs},
     {"residual_cotangent", Role::kInput, "*batch heads queries 1", DType::kF32, flagged_if_known},
     {"query_gradient", Role::kResult, kQueries},
     {"key_gradient", Role::kResult, kKeys},
     {"value_gradient", Role::kResult, kValues},
     {"query_sums", Role::kResult, "*batch heads queries sums", DType::kF32},
     {"bias_gradient", Role::kResult, "*batch? heads? queries? keys", {}, flagged}});

AttentionProblem::AttentionProblem(const Call& call, Family family)
    : call(call),
      op(op_in(call, family)),
      dtype(call["query"].dtype),
      exact(call.attribute<bool>("exact") && dtype == DType::kF32),
      shape(sizes_of(call)),
      query_fields(count_fields(call["query_floats"], call["query_ints"])),
      key_fields(count_fields(call["key_floats"], call["key_ints"])),
      score_function(function_in("score_function")),
      mask_function(function_in("mask_function")),
      heads_share_mask(call.attribute_or("heads_share_mask", false)),
      dropout_bits(dropout_bits_of(call)) {
  if (family == Family::kAttention) expect_results(score_function, true, 1);
  expect_results(mask_function, false, 1);
  expect_float(call["query"]);
  expect_float(call["bias"]);
  shape.left = std::clamp(call.attribute<int64_t>("left"), -kOpen, kOpen);
  shape.right = std::clamp(call.attribute<int64_t>("right"), -kOpen, kOpen);
  // No sum of f16 values overflows an f32, and weights that are rounded to f16 would vanish.
  while (dtype != DType::kF16 && 1 << shape.headroom < shape.keys) ++shape.headroom;
  for (const Argument& argument : call.arguments) {
    const std::string_view axes = argument.declared->axes.text;
    if (axes == kQueries || axes == kKeys || axes == kValues || axes == kOutputs)
      argument.expect(dtype);
  }
  shape.scale = strides_of("scale");
  shape.bias = strides_of("bias");
  shape.mask = strides_of("mask");
  shape.query_lengths = strides_of("query_lengths");
  shape.key_lengths = strides_of("key_lengths");
  shape.offsets = strides_of("offsets");
  shape.sinks = strides_of("sinks");
  shape.dropout = strides_of("dropout");
  shape.dropout_starts = strides_of("dropout_starts");
  shape.query_fields = {strides_of("query_floats"), strides_of("query_ints")};
  shape.key_fields = {strides_of("key_floats"), strides_of("key_ints")};
  shape.tables = {strides_of("float_tables"), strides_of("int_tables")};
}

std::optional<Program> AttentionProblem::function_in(const std::string& attribute) const {
  const Shape encoded = call.attribute_or(attribute, Shape());
  if (encoded.empty()) return {};
  Program program(encoded);
  const auto require = [&](bool holds, const char* what) {
    if (!holds) throw InvalidArgument("the " + attribute + " " + what);
  };
  require(program.int_bits == 32, "must have ints of 32 bits");
  require(program.steps.size() <= kMaxSteps, "has too many steps");
  require(program.fields[kOfQuery] <= words(kOfQuery) && program.fields[kOfKey] <= words(kOfKey) &&
              program.fields.back() == 0,
          "takes a field that the operands lack");
  const int64_t floats = width_of(call["float_tables"]), ints = width_of(call["int_tables"]);
  for (const Statement& s : program.steps) {
    require(!s.is_read() || s.table_start() + s.table_size() <= (s.is_float() ? floats : ints),
            "reads past the end of its tables");
    const bool is_score = s.is_input() && s.group() == kOfKey && s.field() == 0;
    require(!is_score || program.gives_floats(), "must not take the score");
  }
  return program;
}

Strides AttentionProblem::strides_of(std::string_view name) const {
  const Argument& argument = call[name];
  if (!argument) return {};
  const size_t rank = argument.shape.size() - 3;
  uint64_t last[3] = {}, volume = 1, batch_axes = 0;
  for (size_t i = 3; i-- > 0; volume *= argument.shape[rank + i]) {
    last[i] = argument.shape[rank + i] == 1 ? 0 : volume;
  }
  for (size_t axis = rank, bit = 0; axis-- > 0;) {
    if (call.main().shape[axis] > 1) batch_axes |= uint64_t(argument.shape[axis] > 1) << bit++;
  }
  return {batch_axes, volume, last[0], last[1], last[2]};
}

uint64_t AttentionProblem::start(uint64_t entry, const Strides& strides) const {
  uint64_t start = 0, stride = strides.entry;
  for (int i = 0; strides.batch_axes >> i; entry /= shape.batch_sizes[i++]) {
    if (!(strides.batch_axes >> i & 1)) continue;
    start += entry % shape.batch_sizes[i] * stride;
    stride *= shape.batch_sizes[i];
  }
  return start;
}

uint64_t AttentionProblem::pair_cost() const {
  return (score_function ? score_function->cost : 0) + (mask_function ? mask_function->cost : 0) +
         (dropout_bits ? kThreefryCost : 0);
}

bool AttentionProblem::has_slope() const {
  if (!score_function || op == Op::kAttention) return false;
  const Statement& slope = score_function->steps[score_function->results[1]];
  return !slope.is_constant() || slope.float_value() != 1;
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
  expect_float(call["bias_gradient"]);
  shape.bias_gradient = strides_of("bias_gradient");
  const int64_t sums = width_of(call["query_sums"]);
  if (sums != 2 && !(score_function && sums > 2 && sums <= 2 + kMaxFields)) {
    refuse(call["query_sums"],
           "must have 2 sums for each query, or one for each of a score_function's results");
  }
  shape.query_sums = sums;
  expect_results(score_function, true, sums);
}

}  // namespace jmo
