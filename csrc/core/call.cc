#include "csrc/core/call.h"

#include <algorithm>
#include <stdexcept>

namespace jmo {

bool flagged(const Call& call, const Operand& operand) {
  return call.attribute<bool>(std::string("has_") + operand.name);
}

bool flagged_if_known(const Call& call, const Operand& operand) {
  return call.attribute_or(std::string("has_") + operand.name, false);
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
  throw InvalidArgument(std::string("the ") + declared->name + " must be " +
                        std::string(info(wanted).name) + ", not " + std::string(info(dtype).name));
}

Call::Call(const Signature& signature, Attributes attributes, std::vector<Array> operands,
           std::vector<Array> results)
    : signature(signature), attributes_(std::move(attributes)) {
  auto operand = operands.begin(), result = results.begin();
  std::vector<std::string_view> patterns;
  arguments.reserve(signature.operands.size());
  for (const Operand& declared : signature.operands) {
    if (declared.present && !declared.present(*this, declared)) {
      arguments.push_back({{}, &declared});
      patterns.emplace_back();
      continue;
    }
    const bool written = is_result(declared.role);
    auto& next = written ? result : operand;
    for (std::string_view pattern : patterns_for(declared)) {
      if (next == (written ? results : operands).end()) {
        throw InvalidArgument(std::string(written ? "a result" : "an operand") +
                              " is missing: the " + declared.name);
      }
      arguments.push_back({std::move(*next++), &declared, true});
      patterns.push_back(pattern);
      if (declared.dtype) arguments.back().expect(*declared.dtype);
    }
  }
  if (operand != operands.end()) throw InvalidArgument("there are too many operands");
  if (result != results.end()) throw InvalidArgument("there are too many results");
  while (!arguments[main_] || arguments[main_].declared->role == Role::kSetting) ++main_;
  check_shapes(patterns);
}

std::vector<std::string_view> Call::patterns_for(const Operand& declared) const {
  if (declared.axes != kVariadic) return {declared.axes};
  std::vector<std::string_view> patterns;
  auto list = attribute<std::string_view>(std::string(declared.name) + "_axes");
  while (!list.empty()) {
    patterns.push_back(list.substr(0, list.find(',')));
    list.remove_prefix(std::min(patterns.back().size() + 1, list.size()));
  }
  return patterns;
}

void Call::check_shapes(const std::vector<std::string_view>& patterns) {
  std::vector<size_t> order = {main_};
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] && i != main_) order.push_back(i);
  }
  std::vector<Patterned> arrays;
  arrays.reserve(order.size());
  for (size_t i : order) {
    arrays.push_back({arguments[i].declared->name, patterns[i], arguments[i].shape});
  }
  std::vector<Axes> axes = name_axes(arrays, attribute_or("axes", Shape()));
  check_sizes(arrays, axes);
  for (size_t i = 0; i < order.size(); ++i) arguments[order[i]].axes = std::move(axes[i]);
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
