// A user's function, compiled to a list of scalar steps. docs/ffi.md defines the format.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "csrc/formula/steps.h"

namespace jmo {

// One step with its arguments. Those start with the indices of the earlier steps that it takes.
struct Statement {
  Step step;
  std::array<int64_t, 3> arguments;

  size_t operand_count() const { return info(step).operands.size(); }
  bool is_float() const { return info(step).result == 'f'; }
  bool is_constant() const { return step == Step::kFloatConstant || step == Step::kIntConstant; }
  bool is_input() const { return step == Step::kFloatInput || step == Step::kIntInput; }
  bool is_read() const { return step == Step::kFloatRead || step == Step::kIntRead; }

  // An input is one field of one group.
  int64_t group() const { return arguments[0]; }
  int64_t field() const { return arguments[1]; }

  // A read takes its word from this stretch of the tables.
  int64_t table_start() const { return arguments[1]; }
  int64_t table_size() const { return arguments[2]; }

  double float_value() const;
};

// A value that is the product of two steps' values, or only the first's if `second` is negative.
struct Factors {
  int64_t first;
  int64_t second = -1;
};

struct Program {
  static constexpr int64_t kMaxSteps = 4096;
  static constexpr int64_t kMaxResults = 256;
  static constexpr int64_t kMaxFields = 256;  // This limit is for each group.
  static constexpr int64_t kGroups = 3;

  // Anyone can write a custom call by hand, so this trusts nothing, and throws InvalidArgument. The
  // caller must still check that its operands have as many fields and table words as are read.
  explicit Program(const std::vector<int64_t>& encoded);

  // Every input and every entry of a table takes one word.
  size_t word_bytes() const { return int_bits / 8; }
  bool gives_floats() const { return steps[results[0]].is_float(); }

  // Splits a result that is a product of floats, so that a sum can take it in one multiply-add.
  Factors factors_of(int64_t result) const;

  // Tells for each step whether any of these values depends on it.
  std::vector<bool> needed_for(const std::vector<Factors>& values) const;

  int64_t int_bits;
  int64_t float_bits;
  std::vector<Statement> steps;
  std::vector<int64_t> results;  // They are all floats, or all ints.

  std::array<int64_t, kGroups> fields = {};  // It reads no more of each group than this.
  int64_t table_words = 0;                   // It reads no more of the tables than this.
  uint64_t cost = 0;                         // This is the sum of the steps' costs.

 private:
  void append(int64_t code, std::array<int64_t, 3> arguments);
};

}  // namespace jmo
