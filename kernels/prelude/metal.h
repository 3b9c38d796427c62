// The few operations that have a faster spelling on NVIDIA GPUs, as Apple's compiler takes them.
// cuda.h defines the same names.
#include <metal_stdlib>

namespace jmo {

// Unlike fmax and fmin, these keep NaN.
inline float larger(float a, float b) { return a > b || metal::isnan(a) ? a : b; }
inline float smaller(float a, float b) { return a < b || metal::isnan(a) ? a : b; }

inline uint add_words(uint a, uint b) { return a + b; }

inline float widen_f16(ushort bits) { return float(as_type<half>(bits)); }

// Each rounds two floats to the halves of one word.
inline uint narrow_f16(float low, float high) {
  return uint(as_type<ushort>(half(low))) | uint(as_type<ushort>(half(high))) << 16;
}

inline uint narrow_bf16(float low, float high) {
  return uint(as_type<ushort>(bfloat(low))) | uint(as_type<ushort>(bfloat(high))) << 16;
}

}  // namespace jmo
