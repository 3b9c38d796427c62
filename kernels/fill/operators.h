// The operators for the fills that draw no random numbers, and for the gradient of cross-entropy.
// fill.h says what an operator must define.
#pragma once

#include "kernels/lib/exponentials.h"
#include "kernels/lib/fields.h"
#include "kernels/lib/settings.h"
#include "kernels/lib/total.h"
#include "kernels/lines/tile.h"

namespace jmo {

// Computes the values of a pack, for an operator whose function `at` maps an index to a value.
template <typename C, typename Op>
inline Array<typename C::Input::Value, C::width> values_at(Op op, ulong first) {
  Array<typename C::Input::Value, C::width> values;
#pragma unroll
  for (int j = 0; j < C::width; ++j) values.at[j] = op.at(first + j);
  return values;
}

// Returns a * b, rounded on its own. A compiler may fuse an ordinary product into the sum that
// follows it.
inline float unfused_product(float a, float b) { return metal::fma(a, b, 0.0f); }

// Rounds a sum with a nonzero error to the neighbouring float whose last bit is odd. That float
// rounds to half precision just as the exact sum would.
inline float round_to_odd(Total inexact) {
  const uint overshoots = (inexact.error < 0.0f) != (inexact.sum < 0.0f);
  return as_type<float>((as_type<uint>(inexact.sum) - overshoots) | 1);
}

template <typename C>
struct Full {
  typename C::Input::Bits bits;

  static inline Full from(Settings s) {
    return {typename C::Input::Bits(s.whole(FullFields::bits))};
  }

  inline PackOf<C> pack(ulong, PackOf<C>) const {
    PackOf<C> filled = {};
#pragma unroll
    for (int j = 0; j < C::width; ++j) filled.set(j, bits);
    return filled;
  }
};

template <typename E>
struct IntegerLine {
  using Word = typename Wrapping<E>::Value;
  Word start;
  Word step;

  static inline IntegerLine from(Settings s) {
    return {Word(s.whole(SequenceFields::start)), Word(s.whole(SequenceFields::step))};
  }

  inline typename E::Value at(ulong j) const { return typename E::Value(start + Word(j) * step); }
};

// Computes start + j * step in pairs of floats, which have twice the precision of one.
template <typename E>
struct FloatLine {
  Total start;
  Total step;
  float unit;  // Both `start` and `step` count in this unit.

  static inline Total pair(Settings s, int field, float factor) {
    return {s.real(field) * factor, as_type<float>(s.high(field)) * factor};
  }

  // From a large start, the distance to a finite term may exceed the largest float. Such a sequence
  // is therefore computed in units of 4.
  static inline FloatLine from(Settings s) {
    using F = SequenceFields;
    const bool large = metal::fabs(s.real(F::start)) > 1e20f;
    const float factor = large ? 0.25f : 1.0f;
    return {pair(s, F::start, factor), pair(s, F::step, factor), large ? 4.0f : 1.0f};
  }

  inline float at(ulong j) const { return in_units(j) * unit; }

  inline float in_units(ulong j) const {
    const float high = float(j >> 24) * 16777216.0f;
    const float low = float(uint(j) & 0xffffff);
    const Total total = add(add(start, times(high)), times(low));
    const Total exact = add(Total{total.sum, 0.0f}, total.error);
    if (!metal::isfinite(total.sum)) return total.sum;

    // Anything below the precision of the pairs is noise, so that -1 + 10 * 0.1 gives zero.
    const float noise = 5.68434189e-14f;  // 2^-44
    if (metal::fabs(exact.sum) < noise * metal::fabs(start.sum)) return 0.0f;
    const bool inexact = metal::fabs(exact.error) > noise * metal::fabs(exact.sum);
    return sizeof(typename E::Bits) == 4 || !inexact ? exact.sum : round_to_odd(exact);
  }

  inline Total times(float n) const {
    const float rounded = unfused_product(n, step.sum);
    return {rounded, metal::fma(n, step.error, metal::fma(n, step.sum, -rounded))};
  }
};

template <typename C>
struct Sequence {
  using E = typename C::Input;
  using Line = typename Choose<E::floating, FloatLine<E>, IntegerLine<E>>::Type;
  Line line;
  ulong last;

  static inline Sequence from(Settings s) { return {Line::from(s), s.whole(SequenceFields::last)}; }

  // This counts down from the pack's last index, because the first may have wrapped below zero.
  inline PackOf<C> pack(ulong first, PackOf<C>) const {
    ulong j = first + (C::width - 1);
    if (j > last) j -= quotient(j, last + 1) * (last + 1);
    Array<typename E::Value, C::width> values;
#pragma unroll
    for (int n = C::width - 1; n >= 0; --n) {
      values.at[n] = line.at(j);
      j = j == 0 ? last : j - 1;
    }
    return encode(values, E());
  }
};

template <typename C>
struct Trig {
  ulong lag;
  bool absolute;

  static inline Trig from(Settings s) {
    return {ulong(s.low(TrigFields::sine)) << 62, s.low(TrigFields::absolute) != 0};
  }

  // The index is reduced to a fraction of a turn in fixed point, which stays accurate however large
  // the index is.
  inline float at(ulong i) const {
    const ulong turns_high = 0x28be60db9391054a;  // These two words together hold 2^96 / (2 pi).
    const ulong turns_low = 0x7f09d5f4;
    const ulong phase =
        i * turns_high + (i >> 32) * turns_low + (ulong(uint(i)) * turns_low >> 32) - lag;
    const ulong quarter = (phase + (ulong(1) << 61)) >> 62;
    const float angle = float(long(phase - (quarter << 62))) * 3.40612158e-19f;  // 2 pi / 2^64

    // The angle is within an eighth of a turn of zero, so a short Taylor series is enough.
    const float square = angle * angle;
    const bool odd = quarter & 1;
    const Array<float, 5> cosine = {{-1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f}};
    const Array<float, 4> sine = {{1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6}};
    const float value = odd ? metal::fma(polynomial(square, sine) * square, angle, angle)
                            : metal::fma(polynomial(square, cosine), square, 1.0f);
    return absolute ? metal::fabs(value) : quarter == 1 || quarter == 2 ? -value : value;
  }

  inline PackOf<C> pack(ulong first, PackOf<C>) const {
    return encode(values_at<C>(*this, first), typename C::Input());
  }
};

template <typename C>
struct Sparsify {
  static inline Sparsify from(Settings) { return {}; }

  inline PackOf<C> pack(ulong first, PackOf<C> input) const {
    // The pattern holds the 40 bits of the cycle, followed by its start again. Adding 40 to the
    // index corrects one that has wrapped below zero.
    const ulong pattern = 0x3596ac12483596ac;
    const uint kept = uint(pattern >> (first + 40) % 40);
    PackOf<C> output = {};
#pragma unroll
    for (int j = 0; j < C::width; ++j) {
      output.set(j, kept >> j & 1 ? input.get(j) : typename C::Input::Bits(0));
    }
    return output;
  }
};

template <typename C>
struct CrossEntropyGradient {
  ulong label;
  float max;
  float scale;
  float miss;
  float hit;

  static inline CrossEntropyGradient from(Settings s) {
    using F = GradientFields;
    return {s.whole(F::label), s.real(F::max), s.real(F::scale), s.real(F::miss), s.real(F::hit)};
  }

  inline PackOf<C> pack(ulong first, PackOf<C> input) const {
    if (scale == 0.0f) return {};
    const uint place = uint(smaller(ulong(label - first), ulong(C::width)));
    Array<float, C::width> values;
#pragma unroll
    for (int j = 0; j < C::width; ++j) {
      const float term = shifted_exp(C::Input::decode(input.get(j)), max, kLog2E);
      values.at[j] = metal::fma(term, scale, place == uint(j) ? -hit : -miss);
    }
    return encode(values, typename C::Input());
  }
};

}  // namespace jmo
