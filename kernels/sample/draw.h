// The second step of sampling, which draws from the entries at or above the cutoff. It uses the
// Gumbel-max trick, so it is a reduction: the argmax of the scores plus Gumbel noise.
#pragma once

#include "kernels/lib/fields.h"
#include "kernels/lib/random.h"
#include "kernels/reduce/reduce.h"
#include "kernels/sample/filters.h"

namespace jmo {

constant constexpr float kSmallest = 1.17549435e-38f;

template <typename C>
struct Draw {
  using Pick = ArgMax<C>;
  using Monoid = typename Pick::Monoid;
  using Value = float;
  using State = typename Pick::State;
  using Result = State;

  Scorer scorer;
  float cutoff;
  bool greedy;
  Key key;
  ulong first;  // This is the random index of the element whose ordinal is zero.

  static inline bool is_nan(float) { return false; }

  inline float lift(Element<C> e) const { return e.x; }
  inline float neutral() const { return -INFINITY; }
  inline State identity() const { return Pick().identity(); }

  inline float noise(ulong ordinal) const {
    const float u = metal::fmax(random_unit<F32>(key, first + ordinal), kSmallest);
    return greedy ? 0.0f : -metal::precise::log(-metal::precise::log(u));
  }

  // The noise lies between -4.5 and 16, and the row max scores 0. So an entry whose score is below
  // -20.5 cannot win, and needs no noise.
  template <typename R>
  inline State fold(State best, R run) const {
    run.live = 0;
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      const float score = scorer.score(run.values.at[i]);
      const bool competes = run.values.at[i] >= cutoff && score > -20.5f;
      run.values.at[i] = competes ? score + noise(run.ordinal(i)) : -INFINITY;
      run.live |= uint(competes) << i;
    }
    return Pick().fold(best, run);
  }

  inline State merge(State a, State b) const { return Pick().merge(a, b); }
  inline State finish(State best) const { return best; }
};

template <typename Walk, typename Op>
struct Sample {
  using C = typename Walk::Config;

  // Makes the operator for a row, from the max and the cutoff that the Cutoff kernel has written.
  static inline Op prepare(const device uint* all_settings, Outputs out, Task task) {
    if (!task.exists || C::resumes) return {};
    const Settings s = Settings::nth(all_settings, task.start.line[0], C::fields);
    const float temperature = s.real(SampleFields::temperature);
    const float row_max = F32::decode(load_pack<F32, 1>(out.values, 2 * task.line).get(0));
    const float cutoff = F32::decode(load_pack<F32, 1>(out.values, 2 * task.line + 1).get(0));
    return {Scorer::of(row_max, temperature), cutoff, temperature == 0.0f,
            key_in(s, SampleFields::key),
            s.whole(SampleFields::first) - Walk::front_padding(task.start)};
  }

  static inline void run(Memory m, const device uint* all_settings, Outputs out, constant Params& p,
                         ulong group, uint tid) {
    const Task task = assign<Walk>(p, group, tid);
    reduce<Walk>(prepare(all_settings, out, task), m, out, p, task);
  }
};

}  // namespace jmo
