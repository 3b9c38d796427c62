// A vector shuffle that both GCC and Clang compile.
#pragma once

#include <cstddef>

namespace jmo::cpu {

// Picks lanes by number, counting the lanes of a and then those of b. The function is static, so
// that the linker cannot use one instruction set's copy in place of another's.
template <size_t... kLane, class V>
static inline V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kLane...);
#else
  // GCC has Clang's builtin only from version 12 on.
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

}  // namespace jmo::cpu
