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

// In these comments A is the accumulator, x, y and z are strips of the frame, s is a field of the
// point, and `state` is a strip of the caller's. An action leaves its result in A, unless its
// comment says otherwise.
enum class Action : uint8_t {
  kNextPoint,
  kLoad,        // x
  kLoadScalar,  // s
  kStore,       // x = A
  kSplat,       // x = s
  kCall,        // `to` = step(x, y, z), for the rarer steps. This leaves nothing in A.

  kNegate,
  kAbs,
  kSquare,
  kSqrt,
  kRsqrt,
  kExp,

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
  kDistance,          // (s - x)^2
  kPlusDistance,      // (s - x)^2 + A
  kPlusKeptDistance,  // (s - x)^2 + A, and `to` = s - x
  kPlusKeptOpposite,  // (x - s)^2 + A, and `to` = x - s

  // The rest fold A into the caller's states, and leave A as it is.
  kAddToState,         // state += A
  kAddProductToState,  // state += A x
  kAddScaledToState,   // state += A s
  kAddIntToState,      // state += A
  kAddExponential,     // The strip after the state gains exp(A - state).
  kWatch,              // This calls `notify`, unless A <= state in every lane.
  kWatchInt,           // This calls `notify`, unless A < state in every lane.
};

// Its operands are offsets in bytes: within the frame for a strip, and within the point for a
// field.
struct Instruction {
  Action action;
  Step step;
  uint32_t to;  // This strip is written. For a fold, it is the offset of the state instead.
  uint32_t operands[3];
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
  char* frame;  // Its first strip is free for the interpreter's own use.
  const void* tables;

  const char* points;
  size_t point_bytes;
  size_t count;

  char* states;
  size_t state_step;  // The states move on by this many bytes for each point.

  // It is given the state, the accumulator's values, and the number of the point within the run.
  void (*notify)(const Run& run, char* state, const void* values, size_t point);
  void* context;
};

}  // namespace jmo::cpu
