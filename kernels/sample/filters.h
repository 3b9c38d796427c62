// Applies sampling's settings (temperature, top-k, top-p and min-p) to one row.
#pragma once

#include "kernels/lib/collectives.h"
#include "kernels/lib/exponentials.h"
#include "kernels/lib/fields.h"
#include "kernels/lib/settings.h"

namespace jmo {

// Computes an entry's score, which is (x - row_max) / temperature.
struct Scorer {
  float row_max;
  float shrink;
  float inverse_temperature;

  // The reciprocal of a huge temperature is subnormal, and at such a temperature even entries whose
  // distance from the max overflows can be drawn. `shrink` scales both back into range.
  static inline Scorer of(float row_max, float temperature) {
    const float shrink = temperature > 1e30f ? 0.125f : 1.0f;
    return {row_max, shrink, 1.0f / (temperature * shrink)};
  }

  inline float score(float x) const {
    return x == row_max ? 0.0f : metal::fma(x, shrink, -row_max * shrink) * inverse_temperature;
  }
};

struct Filters {
  float temperature;
  uint top_k;
  float top_p;
  float min_p;

  template <typename C>
  static inline Filters nth(const device uint* all_settings, ulong n) {
    const Settings s = Settings::nth(all_settings, n, C::fields);
    return {s.real(SampleFields::temperature), s.low(SampleFields::top_k),
            s.real(SampleFields::top_p),
            C::fields == SampleFields::count ? s.real(SampleFields::min_p) : 0.0f};
  }

  inline bool can_draw(float row_max) const {
    return row_max > -INFINITY && temperature >= 0.0f && temperature < INFINITY &&
           !metal::isnan(top_p) && !metal::isnan(min_p);
  }

  // The next two functions give the weight that a search must keep. Zero means all of it.

  inline ulong count_to_keep(ulong total) const { return top_k < total ? top_k : 0; }

  // This works from the mass that is left out, which a float holds more precisely when top_p is
  // near 1.
  inline ulong mass_to_keep(ulong total) const {
    const ulong rest = ulong(float(total) * (1.0f - metal::fmax(top_p, 0.0f)));
    return total - smaller(rest, ulong(total - 1));
  }

  // Returns the least float whose score reaches log(min_p).
  inline float min_p_cutoff(float row_max) const {
    if (min_p <= 0.0f) return -kLargest;
    if (min_p >= 1.0f) return row_max;
    const float shrink = Scorer::of(row_max, temperature).shrink;
    const float gap = temperature * shrink * metal::precise::log(min_p);
    const float nearest = row_max * shrink + gap;
    // If the max is large, rounding down could let in an entry that is far too unlikely.
    const bool is_short = nearest - row_max * shrink < gap && metal::isfinite(nearest);
    const int step = is_short ? (nearest < 0.0f ? -1 : 1) : 0;
    return metal::fmax(as_type<float>(as_type<int>(nearest) + step) / shrink, -kLargest);
  }
};

}  // namespace jmo
