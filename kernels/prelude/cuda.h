// The prelude for NVIDIA GPUs. The kernels are written in the Metal Shading Language (MSL), and
// this file defines as much of MSL as they use, so that NVRTC can compile the same text. It also
// defines the functions that metal.h defines for Apple's compiler.

// A specialisation leaves some code unreachable on purpose, so the warnings about that are off.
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

// CUDA's barrier fences both kinds of memory, so it ignores these flags.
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
inline float floor(float x) { return floorf(x); }
inline float rint(float x) { return rintf(x); }
inline uint clz(uint bits) { return __clz(bits); }
inline uint popcount(uint bits) { return __popc(bits); }

namespace fast {
inline float divide(float a, float b) { return __fdividef(a, b); }
}  // namespace fast

namespace precise {

inline float log(float x) { return logf(x); }
inline float sqrt(float x) { return sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline float sin(float x) { return sinf(x); }
inline float cos(float x) { return cosf(x); }
inline float pow(float x, float y) { return powf(x, y); }
inline float fmod(float x, float y) { return fmodf(x, y); }

// CUDA's exp2f is accurate to 2 ulp, and MSL allows 4.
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

// Unlike a * b, this is never fused with a sum that uses it.
inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// These three are within 2 ulp, like the instructions that XLA itself uses. The correctly rounded
// ones branch, and take several times as long.
inline float quotient(float a, float b) {
  float y;
  asm("div.full.ftz.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

inline float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

inline float square_root(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Returns a + b. Our grids have one dimension, so gridDim.y is 1, but the compiler cannot know that
// and emits a multiply-add. That frees the integer unit for Threefry's shifts and logic, which keep
// it busy.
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

// CUDA infers address spaces, so MSL's qualifiers for them are defined away.
#define device
#define thread
#define threadgroup
#define constant const

// A tile stays in registers only if no call takes its address, so every function is inlined.
#define inline __forceinline__
