#pragma once

#include <cstddef>

namespace jmo::cpu {

// The lanes of a, then those of b, picked by number. Static, so that no instruction set's copy
// stands in for another's.
template <size_t... kLane, class V>
static inline V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kLane...);
#else
  // GCC has Clang's builtin only from version 12.
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

}  // namespace jmo::cpu
