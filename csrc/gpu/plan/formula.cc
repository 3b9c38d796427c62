#include "csrc/gpu/plan/formula.h"

#include <cstring>

namespace jmo::gpu {
namespace {

std::string variable(int64_t step) { return "v" + std::to_string(step); }

// A constant is written as its bits, which works for infinities and NaN too.
std::string constant_text(const Program& program, const Statement& constant) {
  if (!constant.is_float()) {
    const uint64_t bits = constant.arguments[0];
    return program.int_bits == 64 ? "long(" + std::to_string(bits) + "ul)"
                                  : "int(" + std::to_string(uint32_t(bits)) + "u)";
  }
  const auto narrow = static_cast<float>(constant.float_value());
  uint32_t bits;
  std::memcpy(&bits, &narrow, sizeof bits);
  return "as_type<float>(" + std::to_string(bits) + "u)";
}

std::string expression(const Program& program, const Statement& s) {
  if (s.is_constant()) return constant_text(program, s);
  std::string text = "S::" + std::string(info(s.step).name) + "(";
  if (s.is_input()) {
    text += "group" + std::to_string(s.group()) + ".at[" + std::to_string(s.field()) + "]";
  }
  for (size_t i = 0; i < s.operand_count(); ++i) text += (i ? ", " : "") + variable(s.arguments[i]);
  if (s.is_read()) {
    text +=
        ", tables, " + std::to_string(s.table_start()) + "ul, " + std::to_string(s.table_size());
  }
  return text + ")";
}

}  // namespace

std::string formula_text(const std::string& name, const Program& program,
                         const std::vector<Factors>& values, bool is_near) {
  static_assert(Program::kGroups == 3);
  const std::string integer = program.int_bits == 64 ? "long" : "int";
  const std::string value = program.gives_floats() ? "float" : integer;
  std::string text =
      "struct " + name + " {\n  using S = Steps<" + integer + (is_near ? ", true" : "") +
      ">;\n  template <typename A, typename B, typename C>\n  static inline Array<" + value + ", " +
      std::to_string(2 * values.size()) + "> at(A group0, B group1, C group2, Tables tables) {\n";
  const std::vector<bool> needed = program.needed_for(values);
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const Statement& statement = program.steps[i];
    if (!needed[i]) continue;
    text += "    const " + (statement.is_float() ? "float" : integer) + " " + variable(i) + " = " +
            expression(program, statement) + ";\n";
  }
  text += "    return {{";
  for (const auto [first, second] : values) {
    text += variable(first) + ", " + (second < 0 ? value + "(1)" : variable(second)) + ", ";
  }
  return text + "}};\n  }\n};\n";
}

}  // namespace jmo::gpu
