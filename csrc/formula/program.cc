#include "csrc/formula/program.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <string>

#include "csrc/core/error.h"

namespace jmo {
namespace {

constexpr int64_t kHeader = 3, kPerStep = 4;

void require(bool holds, const char* what) {
  if (!holds) throw InvalidArgument(std::string("the formula is malformed: ") + what);
}

bool is_below(int64_t value, int64_t end) { return 0 <= value && value < end; }

}  // namespace

double Statement::float_value() const {
  double value;
  std::memcpy(&value, &arguments[0], sizeof value);
  return value;
}

Program::Program(const std::vector<int64_t>& encoded) {
  const auto size = static_cast<int64_t>(encoded.size());
  require(size >= kHeader, "it has no header");
  int_bits = encoded[0];
  float_bits = encoded[1];
  require(int_bits == 32 || int_bits == 64, "ints must have 32 or 64 bits");
  require(float_bits == 32 || float_bits == int_bits, "floats must have 32 bits, or an int's");
  const int64_t count = encoded[2];
  require(0 < count && count <= kMaxResults, "it has no results, or too many");
  const int64_t rest = size - kHeader - count;
  require(rest > 0 && rest % kPerStep == 0, "it does not end with a whole step");
  require(rest / kPerStep <= kMaxSteps, "it has too many steps");

  steps.reserve(rest / kPerStep);
  for (auto at = encoded.end() - rest; at != encoded.end(); at += kPerStep) {
    append(at[0], {at[1], at[2], at[3]});
  }
  results.assign(encoded.begin() + kHeader, encoded.end() - rest);
  for (const int64_t result : results) {
    require(is_below(result, steps.size()), "a result is not one of its steps");
    require(steps[result].is_float() == gives_floats(), "its results differ in type");
  }
}

void Program::append(int64_t code, std::array<int64_t, 3> arguments) {
  require(is_below(code, std::size(kSteps)), "a step is unknown");
  const Statement statement = {static_cast<Step>(code), arguments};
  const StepInfo& step = info(statement.step);
  size_t used = step.operands.size();
  for (size_t i = 0; i < used; ++i) {
    require(is_below(arguments[i], steps.size()), "an operand is not an earlier step");
    require(info(steps[arguments[i]].step).result == step.operands[i],
            "an operand has the wrong type");
  }
  if (statement.is_constant()) {
    const bool fits = int_bits == 64 || (INT32_MIN <= arguments[0] && arguments[0] <= INT32_MAX);
    require(statement.is_float() || fits, "a constant does not fit an int");
    used = 1;
  } else if (statement.is_input()) {
    require(is_below(statement.group(), kGroups), "an input's group is unknown");
    require(is_below(statement.field(), kMaxFields), "an input's field is out of range");
    fields[statement.group()] = std::max(fields[statement.group()], statement.field() + 1);
    used = 2;
  } else if (statement.is_read()) {
    require(is_below(statement.table_start(), int64_t{1} << 56), "a table's start is out of range");
    require(0 < statement.table_size() && statement.table_size() <= INT32_MAX,
            "a table's size is out of range");
    table_words = std::max(table_words, statement.table_start() + statement.table_size());
    used = 3;
  }
  for (; used < arguments.size(); ++used) require(!arguments[used], "an unused argument is not 0");
  steps.push_back(statement);
  cost += step.cost;
}

Factors Program::factors_of(int64_t result) const {
  const Statement& last = steps[result];
  if (last.step != Step::kMultiply) return {result};
  return {last.arguments[0], last.arguments[1]};
}

std::vector<bool> Program::needed_for(const std::vector<Factors>& values) const {
  std::vector<bool> needed(steps.size());
  for (const auto [first, second] : values) {
    needed[first] = true;
    if (second >= 0) needed[second] = true;
  }
  for (size_t i = steps.size(); i-- > 0;) {
    for (size_t k = 0; needed[i] && k < steps[i].operand_count(); ++k) {
      needed[steps[i].arguments[k]] = true;
    }
  }
  return needed;
}

}  // namespace jmo
