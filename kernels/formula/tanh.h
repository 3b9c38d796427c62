// The step `tanh` is 1 - 2 / (exp(2x) + 1), except near 0, where that would lose digits. There it
// is x times a polynomial in x^2, whose relative error is 1.2e-7. The CPU includes this file too.
#pragma once

namespace jmo {

struct NearTanh {
  static inline constexpr float end() { return 0.4f; }

  // Gives the coefficient of x^(2 * power).
  static inline constexpr float coefficient(int power) {
    return power == 3 ? -0.047793955f : power == 2 ? 0.13277625f : power == 1 ? -0.33331883f : 1.0f;
  }
};

}  // namespace jmo
