// The table of the steps that a formula is made of. docs/ffi.md defines what each computes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace jmo {

// Exported programs hold these numbers, so a new step goes at the end.
enum class Step : uint8_t {
  kFloatConstant,
  kIntConstant,
  kFloatInput,
  kIntInput,
  kFloatRead,
  kIntRead,
  kNegate,
  kAbs,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFma,
  kRemainder,
  kMaximum,
  kMinimum,
  kFloor,
  kRoundEven,
  kSqrt,
  kRsqrt,
  kExp,
  kLog,
  kSin,
  kCos,
  kPow,
  kRoundToF16,
  kRoundToBF16,
  kRoundToF32,
  kLess,
  kLessEqual,
  kEqual,
  kSignBit,
  kFloatSelect,
  kIntSelect,
  kIntAdd,
  kIntSubtract,
  kIntMultiply,
  kIntDivide,
  kUnsignedDivide,
  kIntLess,
  kIntEqual,
  kBitAnd,
  kBitOr,
  kBitXor,
  kShiftLeft,
  kShiftRight,
  kUnsignedShiftRight,
  kToFloat,
  kUnsignedToFloat,
  kToInt,
  kToUnsigned,
  kTanh,
};

struct StepInfo {
  std::string_view name;      // Its function in kernels/formula/steps.h has this name.
  std::string_view operands;  // It has a letter for each operand: 'f' for a float, 'i' for an int.
  char result;
  uint32_t cost;  // This estimates the instructions that a GPU needs for it.
};

// The rows are in the order of Step.
inline constexpr StepInfo kSteps[] = {
    {"float_constant", "", 'f', 0},
    {"int_constant", "", 'i', 0},
    {"float_input", "", 'f', 0},
    {"int_input", "", 'i', 0},
    {"float_read", "i", 'f', 8},
    {"int_read", "i", 'i', 8},
    {"negate", "f", 'f', 0},
    {"abs", "f", 'f', 0},
    {"add", "ff", 'f', 1},
    {"subtract", "ff", 'f', 1},
    {"multiply", "ff", 'f', 1},
    {"divide", "ff", 'f', 8},
    {"fma", "fff", 'f', 1},
    {"remainder", "ff", 'f', 40},
    {"maximum", "ff", 'f', 2},
    {"minimum", "ff", 'f', 2},
    {"floor", "f", 'f', 4},
    {"round_even", "f", 'f', 4},
    {"sqrt", "f", 'f', 8},
    {"rsqrt", "f", 'f', 6},
    {"exp", "f", 'f', 6},
    {"log", "f", 'f', 20},
    {"sin", "f", 'f', 30},
    {"cos", "f", 'f', 30},
    {"pow", "ff", 'f', 60},
    {"round_to_f16", "f", 'f', 4},
    {"round_to_bf16", "f", 'f', 4},
    {"round_to_f32", "f", 'f', 0},
    {"less", "ff", 'i', 1},
    {"less_equal", "ff", 'i', 1},
    {"equal", "ff", 'i', 1},
    {"sign_bit", "f", 'i', 1},
    {"float_select", "iff", 'f', 1},
    {"int_select", "iii", 'i', 1},
    {"int_add", "ii", 'i', 1},
    {"int_subtract", "ii", 'i', 1},
    {"int_multiply", "ii", 'i', 4},
    {"int_divide", "ii", 'i', 30},
    {"unsigned_divide", "ii", 'i', 30},
    {"int_less", "ii", 'i', 1},
    {"int_equal", "ii", 'i', 1},
    {"bit_and", "ii", 'i', 1},
    {"bit_or", "ii", 'i', 1},
    {"bit_xor", "ii", 'i', 1},
    {"shift_left", "ii", 'i', 2},
    {"shift_right", "ii", 'i', 2},
    {"unsigned_shift_right", "ii", 'i', 2},
    {"to_float", "i", 'f', 4},
    {"unsigned_to_float", "i", 'f', 4},
    {"to_int", "f", 'i', 6},
    {"to_unsigned", "f", 'i', 6},
    {"tanh", "f", 'f', 20},
};

static_assert(sizeof kSteps / sizeof kSteps[0] == static_cast<size_t>(Step::kTanh) + 1);

constexpr const StepInfo& info(Step step) { return kSteps[static_cast<size_t>(step)]; }

}  // namespace jmo
