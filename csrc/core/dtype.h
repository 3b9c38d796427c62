#pragma once

#include <cstddef>
#include <string_view>

#include "csrc/core/error.h"

namespace jmo {

enum class DType {
  kBool,
  kS8,
  kS16,
  kS32,
  kS64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kS4,
  kU4
};

// Kernels see 4-bit integers, or nibbles, as the bytes that hold them, two to a byte.
enum class Kind { kBool, kSigned, kUnsigned, kFloat, kNibbles };

struct DTypeInfo {
  std::string_view name;  // This is NumPy's name.
  std::string_view msl;   // This names its struct in kernels/lib/elements.h, if GPUs have one.
  Kind kind;
  size_t bytes;
};

// The rows are in the order of DType.
inline constexpr DTypeInfo kDTypes[] = {
    {"bool", "Bool", Kind::kBool, 1},      {"int8", "S8", Kind::kSigned, 1},
    {"int16", "S16", Kind::kSigned, 2},    {"int32", "S32", Kind::kSigned, 4},
    {"int64", "S64", Kind::kSigned, 8},    {"uint8", "U8", Kind::kUnsigned, 1},
    {"uint16", "U16", Kind::kUnsigned, 2}, {"uint32", "U32", Kind::kUnsigned, 4},
    {"uint64", "U64", Kind::kUnsigned, 8}, {"float16", "F16", Kind::kFloat, 2},
    {"bfloat16", "BF16", Kind::kFloat, 2}, {"float32", "F32", Kind::kFloat, 4},
    {"float64", "", Kind::kFloat, 8},      {"int4", "U8", Kind::kNibbles, 1},
    {"uint4", "U8", Kind::kNibbles, 1},
};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

inline DType dtype_named(std::string_view name) { return named<DType>(kDTypes, name, "dtype"); }

}  // namespace jmo
