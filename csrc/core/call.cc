#include "csrc/core/call.h"

#include <algorithm>
#include <stdexcept>

namespace jmo {

namespace {

// A call asks for many flags, so their names are put together without an allocation.
class Flag {
 public:
  explicit Flag(const Operand& operand)
      : size_(4 + operand.name.copy(text_ + 4, sizeof text_ - 4)) {}

  operator std::string_view() const { return {text_, size_}; }

 private:
  char text_[32] = "has_";
  size_t size_;
};

}  // namespace

bool flagged(const Call& call, const Operand& operand) {
  return call.attribute<bool>(Flag(operand));
}

bool flagged_if_known(const Call& call, const Operand& operand) {
  return call.attribute_or(Flag(operand), false);
}

Attributes attributes_in(std::map<std::string, Attribute> values) {
  return [values = std::move(values)](std::string_view name, Attribute& value) {
    const auto found = values.find(std::string(name));
    if (found == values.end() || found->second.index() != value.index()) return false;
    value = found->second;
    return true;
  };
}

size_t Argument::bytes() const {
  size_t count = present ? 1 : 0;
  for (int64_t size : shape) count *= size;
  return info(dtype).kind == Kind::kNibbles ? (count + 1) / 2 : count * info(dtype).bytes;
}

void Argument::expect(DType wanted) const {
  if (dtype == wanted) return;
  throw InvalidArgument("the " + std::string(declared->name) + " must be " +
                        std::string(info(wanted).name) + ", not " + std::string(info(dtype).name));
}

Call::Call(const Signature& signature, Attributes attributes, std::vector<Array> operands,
           std::vector<Array> results)
    : signature(signature), attributes_(std::move(attributes)) {
  auto operand = operands.begin(), result = results.begin();
  arguments.reserve(signature.operands.size());
  for (const Operand& declared : signature.operands) {
    if (declared.present && !declared.present(*this, declared)) {
      arguments.push_back({{}, &declared});
      continue;
    }
    const bool written = is_result(declared.role);
    auto& next = written ? result : operand;
    if (next == (written ? results : operands).end()) {
      throw InvalidArgument(std::string(written ? "a result" : "an operand") + " is missing: the " +
                            std::string(declared.name));
    }
    arguments.push_back({std::move(*next++), &declared, true});
    if (declared.dtype) arguments.back().expect(*declared.dtype);
  }
  if (operand != operands.end()) throw InvalidArgument("there are too many operands");
  if (result != results.end()) throw InvalidArgument("there are too many results");
  while (!arguments[main_] || arguments[main_].declared->role == Role::kSetting) ++main_;
  name_axes();
  axes.check_sizes();
}

void Call::name_axes() {
  const size_t count = arguments.size();
  axes = {[this] { return attribute<Shape>("axes"); }, count, count * main().shape.size()};
  const auto add = [&](Argument& argument) {
    const Operand& declared = *argument.declared;
    argument.first_axis = axes.add(declared.name, declared.axes, argument.shape);
  };
  add(arguments[main_]);
  for (size_t i = 0; i < count; ++i) {
    if (i != main_ && arguments[i] && arguments[i].declared->role != Role::kWorkspace)
      add(arguments[i]);
  }
}

const Argument& Call::operator[](std::string_view name) const {
  for (const Argument& argument : arguments) {
    if (argument.declared->name == name) return argument;
  }
  throw std::logic_error(std::string(signature.target) + " declares no " + std::string(name));
}

const Argument* Call::find(std::string_view name) const {
  for (const Argument& argument : arguments) {
    if (argument && argument.declared->name == name) return &argument;
  }
  return nullptr;
}

}  // namespace jmo
