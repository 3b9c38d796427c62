// The operators for the random fills. They round wherever JAX rounds, so that they give its bits.
#pragma once

#include "kernels/fill/operators.h"
#include "kernels/lib/fields.h"
#include "kernels/lib/random.h"
#include "kernels/lib/total.h"

namespace jmo {

template <typename E>
inline float rounded_to(float x) {
  return E::decode(encode(Array<float, 1>{{x}}, E()).get(0));
}

// Computes erfinv as in M. Giles, "Approximating the erfinv function". XLA rounds x * x, which
// moves the tails by about 90 ulps, and this function does the same unless `accurate` is set.
inline float inverse_erf(float x, bool accurate) {
  const float w =
      -metal::precise::log(accurate ? metal::fma(-x, x, 1.0f) : 1.0f - unfused_product(x, x));
  if (w < 5.0f) {
    const Array<float, 9> centre = {{2.81022636e-08f, 3.43273939e-07f, -3.5233877e-06f,
                                     -4.39150654e-06f, 0.00021858087f, -0.00125372503f,
                                     -0.00417768164f, 0.246640727f, 1.50140941f}};
    return polynomial(w - 2.5f, centre) * x;
  }
  const Array<float, 9> tail = {{-0.000200214257f, 0.000100950558f, 0.00134934322f, -0.00367342844f,
                                 0.00573950773f, -0.0076224613f, 0.00943887047f, 1.00167406f,
                                 2.83297682f}};
  return polynomial(metal::precise::sqrt(w) - 3.0f, tail) * x;
}

template <typename C, bool Gaussian>
struct FloatDraw {
  using E = typename C::Input;
  Key key;
  float shift;
  float scale;
  bool whole;
  bool accurate;

  static inline FloatDraw from(Settings s) {
    using F = FloatDrawFields;
    return {key_in(s, F::key), s.real(F::shift), s.real(F::scale), s.low(F::whole) != 0,
            Gaussian && s.low(F::accurate) != 0};
  }

  inline float at(ulong i) const {
    const float u = random_unit<E>(key, i);
    if (Gaussian) {
      const float centred = metal::fma(u, 2.0f, 0.5f / float(1 << E::fraction_bits) - 1.0f);
      const float z = rounded_to<E>(1.41421356f) * rounded_to<E>(inverse_erf(centred, accurate));
      return metal::fma(rounded_to<E>(z), scale, shift);
    }
    return larger(shift, C::fused ? fused(u) : rounded_to<E>(unsigned_product(u)) * sign() + shift);
  }

  // The sign is applied afterwards, because unfused_product() would lose the sign of a zero.
  inline float unsigned_product(float u) const { return unfused_product(u, metal::fabs(scale)); }
  inline float sign() const { return scale < 0.0f ? -1.0f : 1.0f; }

  // Returns u * scale + shift in a form that has been rounded only once when it is stored.
  inline float fused(float u) const {
    if (sizeof(typename E::Bits) == 4) return metal::fma(u, scale, shift);
    // In half precision, the product is exact in f32.
    const Total total = add(Total{unsigned_product(u) * sign(), 0.0f}, shift);
    return metal::fabs(total.error) > 0.0f ? round_to_odd(total) : total.sum;
  }

  inline PackOf<C> pack(ulong first, PackOf<C>) const {
    Array<float, C::width> values = values_at<C>(*this, first);
    if (whole) {
#pragma unroll
      for (int j = 0; j < C::width; ++j) values.at[j] = metal::rint(rounded_to<E>(values.at[j]));
    }
    return encode(values, E());
  }
};

template <typename C>
using Uniform = FloatDraw<C, false>;

template <typename C>
using Normal = FloatDraw<C, true>;

template <typename C>
struct Randint {
  using E = typename C::Input;
  using Word = typename Wrapping<E>::Value;
  Key high_key;
  Key low_key;
  Word least;
  Word span;
  Word multiplier;
  Word mask;

  static inline Randint from(Settings s) {
    using F = RandintFields;
    return {key_in(s, F::high_key), key_in(s, F::low_key),        Word(s.whole(F::least)),
            Word(s.whole(F::span)), Word(s.whole(F::multiplier)), Word(s.whole(F::mask))};
  }

  inline Word reduced(Word n) const { return span ? n % span : n; }

  inline typename E::Value at(ulong i) const {
    Word offset = reduced(random_bits<Word>(low_key, i) & mask);
    // The multiplier is zero if the span is a power of two or is wide, which saves the second draw.
    if (multiplier) {
      offset = reduced(reduced(random_bits<Word>(high_key, i) & mask) * multiplier + offset);
    }
    return typename E::Value(least + offset);
  }

  inline PackOf<C> pack(ulong first, PackOf<C>) const {
    return encode(values_at<C>(*this, first), E());
  }
};

// Draws 4-bit integers. Each byte holds two draws, with the earlier in its low four bits.
template <typename C>
struct Randint4 {
  Randint<C> draws;
  ulong origin;

  static inline Randint4 from(Settings s) {
    return {Randint<C>::from(s), s.whole(RandintFields::first)};
  }

  // The index that Fill passes counts bytes from the origin on, and each byte takes two indices.
  inline uint at(ulong byte) const {
    const ulong i = 2 * byte - origin;
    return (draws.at(i) & 15) | draws.at(i + 1) << 4;
  }

  inline PackOf<C> pack(ulong first, PackOf<C>) const {
    return encode(values_at<C>(*this, first), U8());
  }
};

}  // namespace jmo
