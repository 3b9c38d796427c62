// The prelude for Apple's compiler, which comes before the text of every kernel. It defines in MSL
// the few operations that have a faster spelling on NVIDIA GPUs. cuda.h defines the same names.
#include <metal_stdlib>

// A tile stays in registers only if no call takes its address, and Apple's compiler leaves some
// calls in place unless inlining is forced. Every function in kernels/ is therefore declared
// inline, member functions too.
#define inline inline __attribute__((always_inline))

namespace jmo {

// Unlike fmax and fmin, these two functions propagate NaN.
inline float larger(float a, float b) { return a > b || metal::isnan(a) ? a : b; }
inline float smaller(float a, float b) { return a < b || metal::isnan(a) ? a : b; }

// Metal's safe math mode fuses a product with a sum only within one statement.
inline float rounded_product(float a, float b) { return a * b; }

inline float quotient(float a, float b) { return a / b; }
inline float reciprocal(float x) { return 1.0f / x; }
inline float square_root(float x) { return metal::precise::sqrt(x); }

inline uint add_words(uint a, uint b) { return a + b; }

inline float widen_f16(ushort bits) { return float(as_type<half>(bits)); }

// Rounds to the nearest bf16, with ties to even. The arithmetic is in integers, because the virtual
// GPU of a macOS guest has no bf16 type.
inline uint nearest_bf16(float x) {
  const uint bits = as_type<uint>(x);
  return metal::isnan(x) ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

// These two functions round two floats to half precision, and pack the results in one word.
inline uint narrow_f16(float low, float high) {
  return uint(as_type<ushort>(half(low))) | uint(as_type<ushort>(half(high))) << 16;
}

inline uint narrow_bf16(float low, float high) {
  return nearest_bf16(low) | nearest_bf16(high) << 16;
}

}  // namespace jmo
