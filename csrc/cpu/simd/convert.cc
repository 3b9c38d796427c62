// The loops that convert runs of elements between dtypes.
#include "csrc/cpu/simd/convert.h"

#include "csrc/cpu/simd/elements.h"

namespace jmo::cpu::JMO_ISA {
namespace {

// Calls visit with a value of the C++ type that holds the dtype.
template <class Visit>
Convert with_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kBool:
    case DType::kS4:
    case DType::kU4:
    case DType::kU8:
      return visit(uint8_t{});
    case DType::kU16:
      return visit(uint16_t{});
    case DType::kU32:
      return visit(uint32_t{});
    case DType::kU64:
      return visit(uint64_t{});
    case DType::kS8:
      return visit(int8_t{});
    case DType::kS16:
      return visit(int16_t{});
    case DType::kS32:
      return visit(int32_t{});
    case DType::kS64:
      return visit(int64_t{});
    case DType::kF16:
      return visit(F16{});
    case DType::kBF16:
      return visit(BF16{});
    case DType::kF32:
      return visit(float{});
    case DType::kF64:
      break;
  }
  return visit(double{});
}

template <class From, class To>
void cast(const void* from, void* to, size_t count) {
  const From* source = static_cast<const From*>(from);
  To* target = static_cast<To*>(to);
  if constexpr (kIsHalf<From> || kIsHalf<To>) {
    size_t i = 0;
    for (; i + kLanes<float> <= count; i += kLanes<float>) {
      store(target + i, load<float>(source + i));
    }
    if (i < count) store_up_to(target + i, load_up_to<float>(source + i, count - i), count - i);
  } else {
    for (size_t i = 0; i < count; ++i) target[i] = static_cast<To>(source[i]);
  }
}

template <class From>
void test_nonzero(const void* from, void* to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const From value = static_cast<const From*>(from)[i];
    if constexpr (kIsHalf<From>) {
      static_cast<int32_t*>(to)[i] = (static_cast<uint16_t>(value) & 0x7fff) != 0;
    } else {
      static_cast<int32_t*>(to)[i] = value != 0;
    }
  }
}

template <class To>
void saturate(const void* from, void* to, size_t count) {
  constexpr int32_t kLow = kLowest<To>;
  constexpr int32_t kHigh = kHighest<To>;
  for (size_t i = 0; i < count; ++i) {
    const int32_t value = static_cast<const int32_t*>(from)[i];
    static_cast<To*>(to)[i] = static_cast<To>(value < kLow ? kLow : value > kHigh ? kHigh : value);
  }
}

template <class From, class To>
constexpr bool widens() {
  if (kIsHalf<From>) return std::is_same_v<To, float>;
  if (!std::is_integral_v<From> || sizeof(To) < 4) return false;
  return std::is_integral_v<To> ? sizeof(From) < sizeof(To)
                                : (sizeof(From) == 8) == (sizeof(To) == 8);
}

}  // namespace

Convert widening(DType from, DType to) {
  return with_type(from, [to](auto source) {
    return with_type(to, [](auto target) -> Convert {
      using From = decltype(source);
      using To = decltype(target);
      if constexpr (widens<From, To>()) {
        return cast<From, To>;
      } else {
        return nullptr;
      }
    });
  });
}

Convert truth(DType from) {
  return with_type(from, [](auto source) -> Convert { return test_nonzero<decltype(source)>; });
}

Convert narrowing(DType to) {
  if (to == DType::kBool) return saturate<bool>;
  return with_type(to, [](auto target) -> Convert {
    using To = decltype(target);
    if constexpr (kIsHalf<To>) {
      return cast<float, To>;
    } else if constexpr (sizeof(To) < 4) {
      return saturate<To>;
    } else {
      return nullptr;
    }
  });
}

}  // namespace jmo::cpu::JMO_ISA
