// The steps of a formula. The text that the planner writes calls each by its name in the table,
// csrc/formula/steps.h. I is the formula's int, which is `int` or `long`.
//
// Each step must round its result, so that a formula has the same bits in every kernel. In safe
// math mode, Metal joins a product and a sum only within one statement.
#pragma once

#include "kernels/formula/tanh.h"
#include "kernels/lib/collectives.h"
#include "kernels/lib/exponentials.h"

namespace jmo {

// The words that a formula may read at an index, as floats and as ints.
struct Tables {
  const device uchar* floats;
  const device uchar* ints;
};

// If `IsNear` is set, the caller has checked that every argument of tanh is near 0.
template <typename I, bool IsNear = false>
struct Steps {
  using U = typename Choose<sizeof(I) == 8, ulong, uint>::Type;
  static constant constexpr int width = 8 * sizeof(I);

  static inline I truth(bool holds) { return holds ? I(-1) : I(0); }
  static inline I lowest() { return I(U(1) << (width - 1)); }

  static inline float float_input(U word) { return as_type<float>(uint(word)); }
  static inline I int_input(U word) { return I(word); }

  static inline U word_at(I index, const device uchar* tables, ulong start, int size) {
    const uint inside = uint(smaller(larger(index, I(0)), I(size - 1)));
    return reinterpret_cast<const device U*>(tables)[start + inside];
  }
  static inline float float_read(I index, Tables tables, ulong start, int size) {
    return float_input(word_at(index, tables.floats, start, size));
  }
  static inline I int_read(I index, Tables tables, ulong start, int size) {
    return int_input(word_at(index, tables.ints, start, size));
  }

  static inline float negate(float a) { return -a; }
  static inline float abs(float a) { return metal::fabs(a); }
  static inline float add(float a, float b) { return a + b; }
  static inline float subtract(float a, float b) { return a - b; }
  static inline float multiply(float a, float b) { return rounded_product(a, b); }
  static inline float divide(float a, float b) { return quotient(a, b); }
  static inline float fma(float a, float b, float c) { return metal::fma(a, b, c); }
  static inline float remainder(float a, float b) { return metal::precise::fmod(a, b); }
  static inline float maximum(float a, float b) { return larger(a, b); }
  static inline float minimum(float a, float b) { return smaller(a, b); }
  static inline float floor(float a) { return metal::floor(a); }
  static inline float round_even(float a) { return metal::rint(a); }
  static inline float sqrt(float a) { return square_root(a); }
  static inline float rsqrt(float a) { return metal::precise::rsqrt(a); }
  static inline float exp(float a) { return metal::precise::exp2(a * kLog2E); }
  static inline float log(float a) { return metal::precise::log(a); }
  static inline float sin(float a) { return metal::precise::sin(a); }
  static inline float cos(float a) { return metal::precise::cos(a); }
  static inline float pow(float a, float b) { return metal::precise::pow(a, b); }
  static inline float round_to_f16(float a) { return F16::decode(ushort(F16::encode(a, a))); }
  static inline float round_to_bf16(float a) { return BF16::decode(ushort(BF16::encode(a, a))); }
  static inline float round_to_f32(float a) { return a; }

  static inline I less(float a, float b) { return truth(a < b); }
  static inline I less_equal(float a, float b) { return truth(a <= b); }
  static inline I equal(float a, float b) { return truth(a == b); }
  static inline I sign_bit(float a) { return truth(as_type<int>(a) < 0); }
  static inline float float_select(I condition, float a, float b) { return condition < 0 ? a : b; }
  static inline I int_select(I condition, I a, I b) { return condition < 0 ? a : b; }

  static inline I int_add(I a, I b) { return I(U(a) + U(b)); }
  static inline I int_subtract(I a, I b) { return I(U(a) - U(b)); }
  static inline I int_multiply(I a, I b) { return I(U(a) * U(b)); }
  static inline I int_divide(I a, I b) {
    return b == 0 ? I(-1) : b == I(-1) ? int_subtract(I(0), a) : a / b;
  }
  static inline I unsigned_divide(I a, I b) { return b == 0 ? I(-1) : I(U(a) / U(b)); }
  static inline I int_less(I a, I b) { return truth(a < b); }
  static inline I int_equal(I a, I b) { return truth(a == b); }
  static inline I bit_and(I a, I b) { return a & b; }
  static inline I bit_or(I a, I b) { return a | b; }
  static inline I bit_xor(I a, I b) { return a ^ b; }
  static inline I shift_left(I a, I b) { return U(b) < U(width) ? I(U(a) << U(b)) : I(0); }
  static inline I shift_right(I a, I b) { return a >> smaller(U(b), U(width - 1)); }
  static inline I unsigned_shift_right(I a, I b) {
    return U(b) < U(width) ? I(U(a) >> U(b)) : I(0);
  }

  static inline float to_float(I a) { return float(a); }
  static inline float unsigned_to_float(I a) { return float(U(a)); }
  static inline I to_int(float a) {
    const float end = -float(lowest());
    return a >= end ? ~lowest() : a > -end ? I(a) : metal::isnan(a) ? I(0) : lowest();
  }
  static inline I to_unsigned(float a) {
    return a >= -2.0f * float(lowest()) ? I(-1) : a > 0.0f ? I(U(a)) : I(0);
  }

  static inline float tanh(float a) {
    const float far =
        metal::fma(reciprocal(metal::precise::exp2(a * (2 * kLog2E)) + 1), -2.0f, 1.0f);
    float near = NearTanh::coefficient(3);
#pragma unroll
    for (int i = 2; i >= 0; --i) near = metal::fma(near, a * a, NearTanh::coefficient(i));
    return IsNear || metal::fabs(a) < NearTanh::end() ? rounded_product(a, near) : far;
  }
};

}  // namespace jmo
