// The operators for softmax, log_softmax and their derivatives. Each is a reduction, as
// reduce/operators.h describes, that holds its line's scale. It has its own form of finish(), and
// two more functions for the pass that writes the output:
//
//   finish(total, own)              gives the Result for the elements that `own` has folded
//   apply(result, value, element)   gives the output for a live element, from its lifted value
//   dead()                          gives the output for a dead element
#pragma once

#include "kernels/lib/exponentials.h"
#include "kernels/lines/tile.h"

namespace jmo {

// The scale is split into a signed power of two, which is applied first, and a mantissa in [1, 2),
// which is applied after the max is subtracted. The first product is exact, so it does not matter
// whether the compiler fuses it into the subtraction, and the max always maps to exactly zero.
inline float mantissa(float scale) {
  return as_type<float>((as_type<uint>(scale) & 0x007fffff) | 0x3f800000);
}

template <typename C>
inline float logit(Element<C> e, float scale) {
  return C::scaled ? e.x * as_type<float>(as_type<uint>(scale) & 0xff800000) : e.x;
}

struct Normalizer {
  float base;
  float norm;
};

// Returns the factor that turns exponentials relative to the thread's own max into probabilities.
// For the tile in registers, fold() has already computed those exponentials, and the compiler
// reuses them.
inline Normalizer normalizer(Exponentials total, Exponentials own, float rate) {
  return {finite_floor(own.max), shifted_exp(own.max, total.max, rate) / total.sum};
}

template <typename C, bool Log>
struct Normalize {
  using Value = float;
  using State = Exponentials;
  using Result = Normalizer;
  float scale;

  inline float rate() const { return mantissa(scale) * kLog2E; }
  inline float lift(Element<C> e) const { return logit(e, scale); }
  inline float neutral() const { return -INFINITY; }
  inline State identity() const { return {-INFINITY, 0.0f}; }

  template <typename R>
  inline State fold(State state, R run) const {
    return add(state, run.values, rate());
  }

  inline State merge(State a, State b) const { return add(a, b, rate()); }

  inline Result finish(State total, State own) const {
    if (Log) return {total.max, metal::precise::log(total.sum)};
    return normalizer(total, own, rate());
  }

  inline float apply(Result r, float value, Element<C>) const {
    return Log ? metal::fma(value - r.base, mantissa(scale), -r.norm)
               : shifted_exp(value, r.base, rate()) * r.norm;
  }

  inline float dead() const { return Log ? -INFINITY : 0.0f; }
};

// The derivative of softmax at its result y, along the tangent g, is scale * y * (g - sum(y * g)).
template <typename C>
struct SoftmaxTangent {
  using Value = float;
  using State = float;
  using Result = float;
  float scale;

  inline float lift(Element<C> e) const { return e.x * e.tangent; }
  inline float neutral() const { return 0.0f; }
  inline float identity() const { return 0.0f; }

  template <typename R>
  inline float fold(float sum, R run) const {
    return sum + pairwise<Plus<F32>>(run.values);
  }

  inline float merge(float a, float b) const { return a + b; }
  inline float finish(float sum, float) const { return sum; }
  inline float apply(float sum, float, Element<C> e) const {
    return e.x * (e.tangent - sum) * scale;
  }
  inline float dead() const { return 0.0f; }
};

struct Dual {
  float logit;
  float tangent;
};

struct alignas(16) Weighted {
  Exponentials seen;
  float sum;  // This is the sum of the tangents, which forward mode weights.
};

template <int First, int End, typename Op>
inline Weighted merge_lanes(Op op, Weighted w) {
  if (First >= End) return w;
  const Exponentials seen = merge_lanes<First, End>(op, w.seen);
  return {seen, combine_lanes<First, End, Plus<F32>>(op.rescaled(w, seen.max))};
}

// The derivative of log_softmax. It starts from the logits, because a result that was rounded to
// half precision is too coarse to exponentiate. Forward mode weights each tangent by its
// probability before summing, and reverse mode weights the sum.
template <typename C, bool Reverse>
struct LogSoftmaxTangent {
  using Value = Dual;
  using State = Weighted;
  using Result = Normalizer;
  float scale;

  inline float rate() const { return mantissa(scale) * kLog2E; }
  inline Dual lift(Element<C> e) const { return {logit(e, scale), e.tangent}; }
  inline Dual neutral() const { return {-INFINITY, 0.0f}; }
  inline State identity() const { return {{-INFINITY, 0.0f}, 0.0f}; }

  // Returns the state's sum relative to a new max, which must be no lower than its own.
  inline float rescaled(State w, float max) const {
    return Reverse ? w.sum : w.sum * shifted_exp(w.seen.max, finite_floor(max), rate());
  }

  template <typename R>
  inline State fold(State state, R run) const {
    Array<float, R::size> terms;
#pragma unroll
    for (int i = 0; i < R::size; ++i) terms.at[i] = run.values.at[i].logit;
    const Exponentials seen = add(state.seen, terms, rate());
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      const float weight =
          Reverse ? 1.0f : shifted_exp(terms.at[i], finite_floor(seen.max), rate());
      terms.at[i] = weight * run.values.at[i].tangent;
    }
    return {seen, rescaled(state, seen.max) + pairwise<Plus<F32>>(terms)};
  }

  inline State merge(State a, State b) const {
    const Exponentials seen = add(a.seen, b.seen, rate());
    return {seen, rescaled(a, seen.max) + rescaled(b, seen.max)};
  }

  inline Result finish(State total, State own) const {
    if (!Reverse) return {0.0f, total.sum / total.seen.sum};
    const Normalizer n = normalizer(total.seen, own.seen, rate());
    return {n.base, n.norm * total.sum};
  }

  inline float apply(Result r, Dual value, Element<C>) const {
    const float weight = Reverse ? shifted_exp(value.logit, r.base, rate()) : 1.0f;
    return metal::fma(-weight, r.norm, value.tangent) * scale;
  }

  inline float dead() const { return 0.0f; }
};

template <typename C>
using Softmax = Normalize<C, false>;

template <typename C>
using LogSoftmax = Normalize<C, true>;

template <typename C>
using LogSoftmaxJvp = LogSoftmaxTangent<C, false>;

template <typename C>
using LogSoftmaxVjp = LogSoftmaxTangent<C, true>;

}  // namespace jmo
