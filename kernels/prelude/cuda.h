// As much of MSL as the kernels use, for NVRTC, and the names that metal.h defines.

// Code that a specialisation cannot reach is expected.
#pragma nv_diag_suppress 111, 128

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using int8_t = signed char;
using uint32_t = uint;
using uint64_t = ulong;

template <typename To, typename From>
inline To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

namespace metal {

// The barrier fences both.
enum class mem_flags { mem_device, mem_threadgroup };
inline mem_flags operator|(mem_flags flags, mem_flags) { return flags; }

inline void threadgroup_barrier(mem_flags) { __syncthreads(); }
inline bool simd_all(bool vote) { return __all_sync(~0u, vote); }

inline uint simd_shuffle_xor(uint value, ushort distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

inline uint simd_shuffle(uint value, ushort lane) { return __shfl_sync(~0u, value, lane); }

struct atomic_uint {
  uint value;
};

enum memory_order { memory_order_relaxed };

inline uint atomic_fetch_add_explicit(volatile atomic_uint* object, uint value, memory_order) {
  return atomicAdd(const_cast<uint*>(&object->value), value);
}

inline float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
inline float fmax(float a, float b) { return fmaxf(a, b); }
inline float fmin(float a, float b) { return fminf(a, b); }
inline bool isnan(float x) { return x != x; }
inline bool isfinite(float x) { return fabsf(x) < __uint_as_float(0x7f800000); }
inline float fabs(float x) { return fabsf(x); }
inline float rint(float x) { return rintf(x); }
inline uint clz(uint bits) { return __clz(bits); }
inline uint popcount(uint bits) { return __popc(bits); }

namespace fast {
inline float divide(float a, float b) { return __fdividef(a, b); }
}  // namespace fast

namespace precise {

inline float log(float x) { return logf(x); }
inline float sqrt(float x) { return sqrtf(x); }

// Within 2 ulp, where MSL allows 4.
inline float exp2(float x) { return exp2f(x); }

}  // namespace precise
}  // namespace metal

namespace jmo {

inline float larger(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

inline float smaller(float a, float b) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// Grids have one dimension, which the compiler cannot know. So this is a multiply-add, and leaves
// the integer unit to the shifts and logic that keep it busy.
inline uint add_words(uint a, uint b) { return a * gridDim.y + b; }

inline float widen_f16(ushort bits) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(bits));
  return y;
}

inline uint narrow_f16(float low, float high) {
  uint word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

inline uint narrow_bf16(float low, float high) {
  uint word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

}  // namespace jmo

#define INFINITY __uint_as_float(0x7f800000)
#define NAN __uint_as_float(0x7fc00000)

// CUDA infers address spaces.
#define device
#define thread
#define threadgroup
#define constant const

// A tile stays in registers only if no call takes its address.
#define inline __forceinline__
