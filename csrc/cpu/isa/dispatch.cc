// Detects the processor's features, and chooses an instruction set's table of kernels.
#include "csrc/cpu/isa/dispatch.h"

#include <atomic>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "csrc/core/error.h"

namespace jmo::cpu {

// clang-format off
namespace avx2 { extern const Selectors kSelectors; }
namespace avx512 { extern const Selectors kSelectors; }
namespace baseline { extern const Selectors kSelectors; }
namespace neon { extern const Selectors kSelectors; }
// clang-format on

namespace {

struct InstructionSet {
  const char* name;
  const Selectors* selectors;
  bool available;
};

struct Processor {
  std::vector<InstructionSet> sets;  // The best instruction set comes first.
  bool fma;                          // The processor has a fused multiply-add for f32 and f64.
  bool f16_fma;                      // It has one for f16 that does not go through f32.
};

Processor detect() {
#if defined(__x86_64__)
  // Older compilers cannot ask for these two features by name.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx512_fp16 = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 23 & 1);
  const bool fma = __builtin_cpu_supports("fma");
  const bool avx2 = __builtin_cpu_supports("avx2") && fma && f16c;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  Processor x86{{}, fma || __builtin_cpu_supports("fma4"), avx512 && avx512_fp16};
#if defined(JMO_HAS_AVX)
  x86.sets = {{"avx512", &avx512::kSelectors, avx512}, {"avx2", &avx2::kSelectors, avx2}};
#endif
  x86.sets.push_back({"baseline", &baseline::kSelectors, true});
  return x86;
#elif defined(__aarch64__)
  Processor arm{{{"neon", &neon::kSelectors, true}}, true, false};
#if defined(__linux__)
  arm.f16_fma = getauxval(AT_HWCAP) & HWCAP_FPHP;
#elif defined(__APPLE__)
  arm.f16_fma = true;
#endif
  return arm;
#else
  return {{{"baseline", &baseline::kSelectors, true}}, true, false};
#endif
}

// The result is never destroyed, because a call may still be running when the process exits.
const Processor& processor() {
  static const Processor& detected = *new Processor(detect());
  return detected;
}

const Selectors* find(const std::string& name) {
  for (const InstructionSet& set : processor().sets) {
    if (set.name == name && set.available) return set.selectors;
  }
  throw InvalidArgument("this processor has no instruction set named '" + name + "'");
}

std::atomic<const Selectors*>& chosen() {
  static std::atomic<const Selectors*> set{find(instruction_sets().front())};
  return set;
}

constexpr int kNoOverride = -1;
std::atomic<int> fusing_override{kNoOverride};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : processor().sets) {
    if (set.available) names.emplace_back(set.name);
  }
  return names;
}

void use_instruction_set(const std::string& name) { chosen() = find(name); }

const Selectors& selectors() { return *chosen(); }

void throw_no_kernel(Op op) {
  throw std::logic_error("no CPU kernel for " + std::string(info(op).name));
}

bool fuses(DType dtype) {
  if (dtype != DType::kF16 && dtype != DType::kF32 && dtype != DType::kF64) return false;
  if (const int answer = fusing_override; answer != kNoOverride) return answer;
  return dtype == DType::kF16 ? processor().f16_fma : processor().fma;
}

void override_fusing(std::optional<bool> answer) {
  fusing_override = answer ? *answer : kNoOverride;
}

}  // namespace jmo::cpu
