// The code that the CPU's interpreter runs. It is plain data, which the scheduler writes once for
// each call, and which every instruction set can read.
//
// The interpreter works on *strips*, which are short runs of vectors with one evaluation of the
// formula in each lane. One strip, the *accumulator*, stays in the processor's registers. The
// others lie in the *frame*, which stays in the first-level cache. The code runs once for each of a
// list of *points*, whose fields are the same in every lane.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/formula/steps.h"

namespace jmo::cpu {

// In these comments A is the accumulator, x and y are strips of the frame, s is a field of the
// point, and `state` is a strip of the caller's. An action leaves its result in A, unless its
// comment says otherwise.
enum class Action : uint8_t {
  kLoadScalar,  // s
  kLoadInput,   // The point's own strip of the inputs, times the factor
  kKeep,        // A, for an instruction that only stores
  kSplat,       // `to` = s, and A stays as it is
  kCall,        // step(x, y), where either operand may be A

  kNegate,
  kAbs,
  kSquare,
  kSqrt,
  kRoundToF32,
  kToFloat,

  // These take A and then x, or A and then s.
  kAdd,
  kAddScalar,
  kSubtract,
  kSubtractScalar,
  kSubtractFrom,
  kSubtractFromScalar,
  kMultiply,
  kMultiplyScalar,
  kDivide,
  kDivideInto,
  kMaximum,
  kMinimum,
  kLess,
  kGreater,
  kLessEqual,
  kGreaterEqual,
  kEqual,
  kIntAdd,
  kIntAddScalar,
  kIntSubtract,
  kIntSubtractScalar,
  kIntSubtractFrom,
  kIntSubtractFromScalar,
  kIntLess,
  kIntGreater,
  kIntEqual,
  kBitAnd,
  kBitOr,
  kBitXor,

  kTimesPlus,         // A x + y
  kTimesScalarPlus,   // A s + x
  kSquarePlus,        // A A + x
  kPlusProduct,       // x y + A
  kPlusScaled,        // x s + A
  kSelect,            // A ? x : y
  kKeepIf,            // x ? A : y
  kKeepUnless,        // x ? y : A
  kPlusDistance,      // (s - x)^2 + A
  kPlusKeptDistance,  // (s - x)^2 + A, and `to` = s - x
  kPlusKeptOpposite,  // (x - s)^2 + A, and `to` = x - s

  // The rest fold A into the caller's states, and leave A as it is.
  kSetState,           // state = A
  kAddToState,         // state += A
  kAddProductToState,  // state += A x
  kAddScaledToState,   // state += A s
  kAddIntToState,      // state += A
  kAddExponential,     // The strip after the state gains exp(A - state).
  kNegateAndWatch,     // This is kNegate and then kWatch, with which every min ends.
  kWatch,              // This calls `notify`, unless A <= state in every lane.
  kWatchInt,           // This calls `notify`, unless A < state in every lane.
};

// Choosing an action takes about as long as a short one does. So the loads and stores around an
// action are part of its instruction, and a row of equal actions is chosen only once.
//
// The operands are offsets in bytes: within the frame for a strip, and within the point for a
// field.
struct Instruction {
  static constexpr uint32_t kZeros = 1;

  Action action;
  Step step;
  uint16_t repeats;  // This many instructions follow with the same action, and nothing in between.
  uint32_t load;     // Unless this is 0, A is first set to this strip, or to zeros.
  uint32_t store;    // Unless this is 0, A is stored in this strip at the end.
  uint32_t to;       // Some actions write this strip. For a fold, it is the offset of the state.
  uint32_t operands[2];
  int64_t table_start, table_size;  // Only a read has these.
};

// A strip that the caller must fill before the code runs.
struct Source {
  static constexpr int kConstant = -1;

  uint32_t offset;
  int group;      // This is the group of an input, or kConstant.
  uint64_t word;  // This is the field of an input, or the bits of a constant.
};

// Runs of the code over consecutive points.
struct Run {
  const Instruction* code;
  size_t code_size;
  char* frame;  // Its first strip holds the accumulator whenever the registers cannot.
  const void *float_tables, *int_tables;

  const char* points;
  size_t point_bytes;
  size_t count;

  char* states;
  size_t state_step;  // The states move on by this many bytes for each point.

  // It is given the state, the accumulator's values, and the number of the point within the run.
  void (*notify)(const Run& run, char* state, const void* values, size_t point);
  void* context;

  // Only kLoadInput needs these. The inputs move on by `input_step` bytes for each point.
  const char* inputs = nullptr;
  size_t input_step = 0;
  float input_factor = 1;
};

}  // namespace jmo::cpu
