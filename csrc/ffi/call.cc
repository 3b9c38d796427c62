#include "csrc/ffi/call.h"

#include <string>

#include "csrc/core/error.h"

namespace jmo {
namespace {

namespace ffi = xla::ffi;

// Old headers have no names for these.
constexpr auto kXlaS4 = static_cast<ffi::DataType>(21);
constexpr auto kXlaU4 = static_cast<ffi::DataType>(22);

// In the order of DType.
constexpr ffi::DataType kXlaTypes[] = {
    ffi::DataType::PRED,
    ffi::DataType::S8,
    ffi::DataType::S16,
    ffi::DataType::S32,
    ffi::DataType::S64,
    ffi::DataType::U8,
    ffi::DataType::U16,
    ffi::DataType::U32,
    ffi::DataType::U64,
    ffi::DataType::F16,
    ffi::DataType::BF16,
    ffi::DataType::F32,
    ffi::DataType::F64,
    kXlaS4,
    kXlaU4,
};

struct Array {
  const char* name;
  DType dtype;
  Shape shape;

  const Array& expect(DType wanted) const {
    if (dtype == wanted) return *this;
    throw InvalidArgument(std::string(name) + " must be " + std::string(info(wanted).name) +
                          ", not " + std::string(info(dtype).name));
  }

  const Array& expect(const Shape& wanted) const {
    if (shape == wanted) return *this;
    throw InvalidArgument(std::string(name) + " must have the shape " + describe(wanted));
  }
};

// Hands out the operands and results in order, and records where each lies.
class Reader {
 public:
  Reader(ffi::RemainingArgs operands, ffi::RemainingRets results, Buffers& buffers)
      : operands_(operands), results_(results), buffers_(buffers) {}

  Array operand(Slot slot, const char* name) {
    auto buffer = operands_.get<ffi::AnyBuffer>(operands_taken_++);
    if (!buffer.has_value()) throw InvalidArgument(std::string("an operand is missing: ") + name);
    return record(slot, name, buffer.value());
  }

  Array result(Slot slot, const char* name) {
    auto buffer = results_.get<ffi::AnyBuffer>(results_taken_++);
    if (!buffer.has_value()) throw InvalidArgument(std::string("a result is missing: ") + name);
    return record(slot, name, *buffer.value());
  }

  void expect_end() const {
    if (operands_taken_ != operands_.size()) throw InvalidArgument("there are too many operands");
    if (results_taken_ != results_.size()) throw InvalidArgument("there are too many results");
  }

 private:
  Array record(Slot slot, const char* name, ffi::AnyBuffer buffer) {
    for (size_t i = 0; i < std::size(kXlaTypes); ++i) {
      if (kXlaTypes[i] != buffer.element_type()) continue;
      const size_t count = buffer.element_count();
      const bool packed = kDTypes[i].kind == Kind::kNibbles;
      buffers_[slot] = {buffer.untyped_data(), packed ? (count + 1) / 2 : count * kDTypes[i].bytes};
      const auto sizes = buffer.dimensions();
      return {name, static_cast<DType>(i), Shape(sizes.begin(), sizes.end())};
    }
    throw InvalidArgument(std::string("there is no kernel for the dtype of ") + name);
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  Buffers& buffers_;
  size_t operands_taken_ = 0;
  size_t results_taken_ = 0;
};

template <typename T>
T attribute(const ffi::Dictionary& attributes, const char* name) {
  auto value = attributes.get<T>(name);
  if (value.has_value()) return value.value();
  throw InvalidArgument(std::string("the attribute '") + name + "' is missing or has a wrong type");
}

std::optional<uint8_t> known_byte(Op op, const ffi::Dictionary& attributes) {
  const auto byte = attribute<int64_t>(attributes, "byte");
  if (byte == -1) return std::nullopt;
  if (op == Op::kFull && byte >= 0 && byte <= UINT8_MAX) return static_cast<uint8_t>(byte);
  throw InvalidArgument("the attribute 'byte' must be -1, or for full, from 0 to 255");
}

Shape without(Shape shape, const Shape& ascending_axes) {
  for (auto axis = ascending_axes.rbegin(); axis != ascending_axes.rend(); ++axis) {
    shape.erase(shape.begin() + *axis);
  }
  return shape;
}

}  // namespace

Call decode_call(Family family, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
  Call call;
  Problem& problem = call.problem;

  call.implementation = attribute<std::string_view>(attributes, "implementation");
  problem.op = op_named(attribute<std::string_view>(attributes, "op"));
  const OpInfo& op = info(problem.op);
  if (op.family != family) {
    throw InvalidArgument("the op '" + std::string(op.name) + "' belongs to another target");
  }
  const auto axis_list = attribute<ffi::Span<const int64_t>>(attributes, "axes");
  const Shape axes(axis_list.begin(), axis_list.end());
  const bool normalizes = family == Family::kSoftmax || family == Family::kTangent;
  if (family == Family::kReduce) problem.correction = attribute<double>(attributes, "correction");
  if (family == Family::kFill) problem.byte = known_byte(problem.op, attributes);

  Reader reader(operands, results, call.buffers);
  // A fill that reads no array takes its shape and dtype from the one that it writes.
  const Array array =
      op.inputs ? reader.operand(kInput, "the input") : reader.result(kOutput, "the output");
  problem.input = problem.output = array.dtype;
  if (op.inputs == 2)
    reader.operand(kTangent, "the tangent").expect(array.dtype).expect(array.shape);
  SideShapes sides;
  if (op.fields) {
    sides.settings = reader.operand(kSettings, "the settings").expect(DType::kU32).shape;
  } else if (attribute<bool>(attributes, "has_mask")) {
    sides.mask = reader.operand(kMask, "the mask").expect(DType::kBool).shape;
  }
  if (normalizes && attribute<bool>(attributes, "has_scale")) {
    const DType dtype = array.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
    sides.scale = reader.operand(kScale, "the scale").expect(dtype).shape;
  }
  if (normalizes && attribute<bool>(attributes, "has_lengths")) {
    sides.lengths = reader.operand(kLengths, "lengths").expect(DType::kS32).shape;
  }
  set_shapes(problem, array.shape, axes, sides);

  const Shape shape = op.reduces() ? without(array.shape, axes) : array.shape;
  if (op.inputs && op.yields != Yields::kNothing) {
    Shape values = shape;
    if (op.values > 1) values.push_back(op.values);
    problem.output = reader.result(kOutput, "the output").expect(values).dtype;
  }
  if (op.indexed) problem.index = reader.result(kIndex, "the positions").expect(shape).dtype;
  reader.result(kWorkspace, "the workspace").expect(DType::kU8);
  reader.expect_end();

  check_dtypes(problem);
  if (op.reduces() && problem.geometry.line_length() == 0 && problem.geometry.lines() != 0) {
    throw InvalidArgument("the kernels cannot reduce an empty axis");
  }
  return call;
}

}  // namespace jmo
