// The vector operations for arm64 processors, which all have NEON. portable.h documents them.
#pragma once

#include <arm_neon.h>

#include "csrc/cpu/isa/portable.h"

namespace jmo::cpu::neon {

struct Isa : Portable<Isa, 16> {
  static constexpr int kRegisters = 32;
  static constexpr bool kFuses = true;
  static constexpr bool kShufflesBytes = true;
  static constexpr bool kKeepsNans = true;

  static Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
  static Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
  static Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static Vec<double> fused(Vec<double> a, Vec<double> b, Vec<double> c) {
    return vfmaq_f64(c, a, b);
  }
  static Floats sqrt(Floats x) { return vsqrtq_f32(x); }
  static Vec<double> sqrt(Vec<double> x) { return vsqrtq_f64(x); }

  template <int kBits>
  static Words rotate_left(Words x) {
    return vsriq_n_u32(x << kBits, x, 32 - kBits);
  }

  template <class V>
  static V opaque(V x) {
    asm("" : "+w"(x));
    return x;
  }

  static Floats load_f16(const void* source) { return vcvt_f32_f16(read<float16x4_t>(source)); }
  static HalfWords round_to_f16(Floats x) { return bit_cast<HalfWords>(vcvt_f16_f32(x)); }
};

}  // namespace jmo::cpu::neon
