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

Fields fields_in(const Call& call, const char* floats, const char* ints) {
  return {call[floats].as<uint32_t>(), call[ints].as<uint32_t>()};
}

}  // namespace

Elements elements_of(const Argument& argument) {
  return {argument.data, argument.dtype, argument.bytes() / info(argument.dtype).bytes,
          argument ? int(argument.shape.back()) : 0};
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
          problem.call["statistics"].as<float>(),
          {problem.query_fields.floats, problem.query_fields.all()},
          {problem.key_fields.floats, problem.key_fields.all()},
          problem.dropout_bits};
}

Entries::Entries(const AttentionProblem& problem)
    : problem_(problem),
      scales_(problem.call["scale"].as<float>()),
      query_lengths_(problem.call["query_lengths"].as<int32_t>()),
      key_lengths_(problem.call["key_lengths"].as<int32_t>()),
      offsets_(problem.call["offsets"].as<int32_t>()),
      sinks_(problem.call["sinks"].as<float>()),
      dropout_(problem.call["dropout"].as<uint32_t>()),
      dropout_starts_(problem.call["dropout_starts"].as<uint32_t>()),
      query_fields_(fields_in(problem.call, "query_floats", "query_ints")),
      key_fields_(fields_in(problem.call, "key_floats", "key_ints")),
      tables_(fields_in(problem.call, "float_tables", "int_tables")) {}

Entry Entries::operator[](uint64_t index) const {
  const AttentionShape& shape = problem_.shape;
  const auto start = [&](const Strides& strides) {
    return strides.batch_axes ? problem_.start(index, strides) : 0;
  };
  const auto live = [&](const int32_t* lengths, const Strides& strides, int all) {
    return lengths ? std::clamp(lengths[start(strides)], 0, all) : all;
  };
  const auto own = [&](Fields all, const FieldStrides& strides) -> Fields {
    return {all.floats + start(strides.floats), all.ints + start(strides.ints)};
  };
  const int64_t offset = offsets_ ? offsets_[start(shape.offsets)] : 0;
  const int64_t from = offset - shape.left, to = offset + shape.right + 1;
  const int queries = from < to ? live(query_lengths_, shape.query_lengths, shape.queries) : 0;
  const int keys = live(key_lengths_, shape.key_lengths, shape.keys);
  return {index,
          start(shape.bias),
          start(shape.mask),
          scales_[start(shape.scale)],
          queries,
          keys,
          from,
          to,
          sinks_ + start(shape.sinks),
          dropout_ + start(shape.dropout),
          dropout_starts_ + start(shape.dropout_starts),
          own(query_fields_, shape.query_fields),
          own(key_fields_, shape.key_fields),
          own(tables_, shape.tables)};
}

uint64_t Entries::threads(const ThreadPool& pool, int products) const {
  const AttentionShape& shape = problem_.shape;
  const uint64_t most = concurrency(pool, UINT64_MAX);
  const double rows = double(shape.queries) * shape.heads;
  const double size = (shape.head_size + shape.value_size) / 2.0;
  const double per_step =
      (products * (size + kExponentialWork) + problem_.pair_cost()) / kThreadWork;
  double worth = 0;
  for (uint64_t i = 0; i < shape.batch && worth < most; ++i) {
    const double keys = length(keys_seen((*this)[i], {0, shape.queries}));
    worth += per_step * (rows * keys + kElementWork * (rows + keys * shape.key_heads));
  }
  return std::clamp<double>(worth, 1, most);
}

}  // namespace jmo::cpu
