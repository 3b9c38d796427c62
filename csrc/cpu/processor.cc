#include "csrc/cpu/processor.h"

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jmo::cpu {
namespace {

struct Features {
  bool avx2;
  bool fma;      // for f32 and f64
  bool f16_fma;  // in f16 itself, not by way of f32
};

Features detect() {
#if defined(__x86_64__)
  // Older compilers cannot ask for these two by name.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx512_fp16 = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 23 & 1);
  const bool fma = __builtin_cpu_supports("fma");
  return {__builtin_cpu_supports("avx2") && fma && f16c, fma || __builtin_cpu_supports("fma4"),
          __builtin_cpu_supports("avx512f") && avx512_fp16};
#elif defined(__aarch64__) && defined(__linux__)
  return {false, true, (getauxval(AT_HWCAP) & HWCAP_FPHP) != 0};
#elif defined(__aarch64__) && defined(__APPLE__)
  return {false, true, true};
#else
  return {false, true, false};
#endif
}

const Features& features() {
  static const Features detected = detect();
  return detected;
}

constexpr int kNoOverride = -1;
std::atomic<int> fusing_override{kNoOverride};

}  // namespace

bool has_avx2() { return features().avx2; }

bool fuses(DType dtype) {
  if (dtype != DType::kF16 && dtype != DType::kF32 && dtype != DType::kF64) return false;
  if (const int answer = fusing_override; answer != kNoOverride) return answer;
  return dtype == DType::kF16 ? features().f16_fma : features().fma;
}

void override_fusing(std::optional<bool> answer) {
  fusing_override = answer ? *answer : kNoOverride;
}

}  // namespace jmo::cpu
