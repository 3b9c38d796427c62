// Draws from a row with no sort: radix selection finds the cutoff, and Gumbel-max the position.
#include "csrc/cpu/families.h"
#include "csrc/cpu/sample/candidates.h"
#include "csrc/cpu/simd/math.h"
#include "csrc/cpu/simd/settings.h"
#include "csrc/cpu/simd/threefry.h"
#include "kernels/lib/fields.h"

namespace jmo::cpu::JMO_ISA {
namespace {

using V = Vec<float>;
constexpr size_t kWidth = kLanes<float>;

// Integers in the order of the floats. Adding zero makes the two zeros one.
Ints<float> keys_of(V x) {
  const auto bits = bit_cast<Ints<float>>(x + 0.0f);
  return bits ^ (bits >> 31 & INT32_MAX);
}

int32_t key_of(float x) { return keys_of(splat(x))[0]; }
float value_of(int32_t key) { return bit_cast<float>(key < 0 ? key ^ INT32_MAX : key); }

int bit_width(uint64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }

struct Scores {
  float peak;
  float temperature;
  // A huge temperature brings gaps into play that overflow.
  float shrink = temperature > 1e30f ? 0.125f : 1.0f;

  V of(V x) const {
    return zero_where(x == peak, (x * shrink - peak * shrink) / (temperature * shrink));
  }

  // The least float with at least this share of the peak's mass.
  float reaching(float share) const {
    if (share <= 0) return Limits<float>::lowest();
    if (share >= 1 || peak == kHighest<float>) return peak;
    // Rounded as a score is, so that an entry with just that share is kept.
    const float gap = temperature * shrink * __builtin_logf(share);
    const float nearest = larger(peak * shrink + gap, Limits<float>::lowest() * shrink);
    // Beside a large peak, rounding could let in an entry that is far too unlikely.
    return (nearest - peak * shrink < gap ? value_of(key_of(nearest) + 1) : nearest) / shrink;
  }
};

// The weights of the entries with keys in a range, in bins of equal width from the top down.
class Histogram {
 public:
  // There are about as many bins as entries, so that a short row does not pay for a long one's.
  Histogram(int32_t least, int32_t most, size_t entries)
      : most_(most), extent_(static_cast<uint32_t>(most) - least) {
    const int bits = smaller(larger(bit_width(entries), kFewestBits), kMostBits);
    shift_ = larger(bit_width(extent_) - bits, 0);
    bins_ = (extent_ >> shift_) + 1;
    std::memset(weights_, 0, (bins_ + kWidth) * sizeof(double));
  }

  template <class Weigh>
  void add(const Entries& entries, Weigh weigh) {
    using B = Bits<float>;
    uint32_t bins[Entries::kCapacity];
    float weights[Entries::kCapacity];
    // Entries out of range go past the last bin, and each lane has its own place there.
    const B spare = bins_ + bit_cast<B>(iota<float>());
    B nearest = nearest_, farthest = farthest_;
    for (size_t i = 0; i < entries.count; i += kWidth) {
      const V x = load<float>(entries.values + i);
      const B depth = static_cast<uint32_t>(most_) - bit_cast<B>(keys_of(x));
      const auto outside = depth > extent_;
      nearest = smaller(nearest, depth);
      farthest = larger(farthest, zero_where(outside, depth));
      store(bins + i, select(outside, spare, depth >> shift_));
      store(weights + i, weigh(x));
    }
    nearest_ = nearest;
    farthest_ = farthest;
#pragma GCC unroll 4
    for (size_t i = 0; i < entries.count; ++i) weights_[bins[i]] += weights[i];
  }

  double total() const {
    double sum = 0;
    for (uint32_t bin = 0; bin < bins_; ++bin) sum += weights_[bin];
    return sum;
  }

  // Narrows the range to the bin in which the weight from the top reaches `wanted`, and takes off
  // the weight above it. If rounding leaves the total short, that is the last bin with any.
  void narrow(int32_t& least, int32_t& most, double& wanted) const {
    uint32_t last = bins_ - 1;
    while (last > 0 && weights_[last] == 0) --last;
    uint32_t bin = 0;
    for (; bin < last && weights_[bin] < wanted; ++bin) wanted -= weights_[bin];

    const uint32_t nearest =
        across_lanes(nearest_, [](auto a, auto b) { return smaller(a, b); })[0];
    const uint32_t farthest = across_lanes(farthest_, kLarger)[0];
    const uint32_t top = bin << shift_;
    most = most_ - larger(top, nearest);
    least = most_ - smaller(top + ((1u << shift_) - 1), farthest);
  }

 private:
  static constexpr int kFewestBits = 5;
  static constexpr int kMostBits = 11;

  int32_t most_;
  uint32_t extent_;
  int shift_;
  uint32_t bins_;

  // The least and greatest distance below the top that an entry had.
  Bits<float> nearest_ = splat(UINT32_MAX);
  Bits<float> farthest_{};

  double weights_[(1 << kMostBits) + kWidth];
};

// The largest entry such that those at or above it weigh goal(total), where `total` is the weight
// from `cutoff` up. A goal that is NaN leaves the cutoff as it is.
template <class S, class Weigh, class Goal>
float raise_cutoff(Candidates<S>& candidates, float cutoff, float peak, Weigh weigh, Goal goal) {
  int32_t least = key_of(cutoff);
  int32_t most = key_of(peak);
  double wanted = 0;
  for (bool first = true; first || least < most; first = false) {
    const float low = value_of(least), high = value_of(most);
    Histogram histogram(least, most, candidates.bound(low, high));
    candidates.scan(low, high, [&](const Entries& entries) { histogram.add(entries, weigh); });
    if (first) wanted = goal(histogram.total());
    if (wanted != wanted) return cutoff;
    histogram.narrow(least, most, wanted);
  }
  return value_of(most);
}

// The entry with the highest score plus Gumbel noise, among those that it has seen.
class Race {
 public:
  // The noise lies between -4.5 and 16, so an entry whose score is under this cannot beat the peak.
  static constexpr double kHopeless = -21;

  Race(Settings settings, Scores scores, float cutoff)
      : first_(settings.integer(SampleFields::first)),
        key_(settings.integer(SampleFields::key)),
        scores_(scores),
        cutoff_(cutoff) {}

  void add(const Entries& entries) {
    static_assert(kInterleaved * kWidth <= Entries::kPadding);
    for (size_t i = 0; i < entries.count; i += kInterleaved * kWidth) {
      Threefry<kInterleaved> state;
#pragma GCC unroll 8
      for (size_t v = 0; v < kInterleaved; ++v) {
        const auto positions = read<Words>(entries.positions + i + v * kWidth);
        state.low[v] = positions + static_cast<uint32_t>(first_);
        const auto minus_carry = bit_cast<Words>(state.low[v] < positions);
        state.high[v] = static_cast<uint32_t>(first_ >> 32) - minus_carry;
      }
      state.encrypt(key_);
#pragma GCC unroll 8
      for (size_t v = 0; v < kInterleaved; ++v) {
        enter(entries, i + v * kWidth, unit_draw<float, float>(state.high[v] ^ state.low[v]));
      }
    }
  }

  int32_t winner() const { return winner_; }

 private:
  // -log(u) is at least 1 - u, so a new leader needs exp(score - best) > 1 - u. Few entries pass
  // that test, which leaves room for rounding, and only they need the logarithms.
  void enter(const Entries& entries, size_t i, V u) {
    const V x = load<float>(entries.values + i);
    const V score = scores_.of(x);
    const auto hopeful = (x >= cutoff_) & (exp(score - (best_ - 0x1p-10f)) > 1 - u);
    if (__builtin_expect(any(hopeful), false)) settle(hopeful, score, u, entries.positions + i);
  }

  [[gnu::noinline]] void settle(Ints<float> hopeful, V score, V u, const uint32_t* positions) {
    const V totals = score - log(-log(larger(u, splat(Limits<float>::min()))));
    for (size_t lane = 0; lane < kWidth; ++lane) {
      if (!hopeful[lane] || totals[lane] <= best_) continue;
      best_ = totals[lane];
      winner_ = positions[lane];
    }
  }

  uint64_t first_;
  uint64_t key_;
  Scores scores_;
  float cutoff_;
  float best_ = -5;  // the peak always does better
  int32_t winner_ = -1;
};

template <class S>
[[gnu::flatten]] Drawn sample(const Row& row) {
  constexpr float kNaN = Limits<float>::quiet_NaN();
  const Settings settings{row.settings};
  const float temperature = settings.number<float>(SampleFields::temperature);
  const uint64_t top_k = settings.integer(SampleFields::top_k);
  const float top_p = settings.number<float>(SampleFields::top_p);
  const float min_p = row.has_min_p ? settings.number<float>(SampleFields::min_p) : 0;

  Candidates<S> candidates(row);
  const float peak = candidates.peak() + 0.0f;
  const bool valid =
      temperature >= 0 && temperature < kHighest<float> && top_p == top_p && min_p == min_p;
  if (!valid || !(peak > kLowest<float>)) return {peak, kNaN, -1};
  if (temperature == 0) return {peak, peak, candidates.first_position(peak)};

  const Scores scores{peak, temperature};
  float cutoff = Limits<float>::lowest();
  if (top_k > 0 && top_k < row.length) {
    // This usually leaves so few candidates that no later pass reads the row.
    cutoff = larger(cutoff, candidates.reached_by(top_k + 1));
    cutoff = raise_cutoff(
        candidates, cutoff, peak, [](V) { return splat(1.0f); },
        [k = static_cast<double>(top_k)](double count) { return k < count ? k : kNaN; });
  }
  if (top_p <= 0) {
    cutoff = peak;
  } else if (top_p < 1) {
    cutoff = raise_cutoff(
        candidates, cutoff, peak, [scores](V x) { return exp(scores.of(x)); },
        [top_p](double mass) { return top_p * mass; });
  }
  cutoff = larger(cutoff, scores.reaching(min_p));

  Race race(settings, scores, cutoff);
  const auto least =
      static_cast<float>(larger<double>(cutoff, peak + Race::kHopeless * temperature));
  candidates.scan(least, peak, [&](const Entries& entries) { race.add(entries); });
  return {peak, cutoff, race.winner()};
}

}  // namespace

SampleKernel select_sample(DType dtype) {
  if (dtype == DType::kF16) return sample<F16>;
  return dtype == DType::kBF16 ? sample<BF16> : sample<float>;
}

}  // namespace jmo::cpu::JMO_ISA
