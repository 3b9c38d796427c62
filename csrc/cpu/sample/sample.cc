// Samples from a row on the CPU, without sorting it. Radix selection finds the cutoff, which is the
// least value that may be drawn, and the Gumbel-max trick then picks the position.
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

// Maps floats to integers in the same order. Adding zero turns -0 into +0, so the two get one key.
Ints<float> keys_of(V x) {
  const auto bits = bit_cast<Ints<float>>(x + 0.0f);
  return bits ^ (bits >> 31 & INT32_MAX);
}

int32_t key_of(float x) { return keys_of(splat(x))[0]; }
float value_of(int32_t key) { return bit_cast<float>(key < 0 ? key ^ INT32_MAX : key); }

int bit_width(uint64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }

struct Scores {
  float row_max;
  float temperature;
  // At a huge temperature, even entries whose distance from the max overflows can be drawn. This
  // factor scales such distances back into range.
  float shrink = temperature > 1e30f ? 0.125f : 1.0f;

  V of(V x) const {
    return zero_where(x == row_max, (x * shrink - row_max * shrink) / (temperature * shrink));
  }

  // Returns the least float whose mass is at least this share of the mass of the row max.
  float reaching(float share) const {
    if (share <= 0) return Limits<float>::lowest();
    if (share >= 1 || row_max == kHighest<float>) return row_max;
    // The gap is rounded as a score is, so that an entry with exactly that share is kept.
    const float gap = temperature * shrink * __builtin_logf(share);
    const float nearest = larger(row_max * shrink + gap, Limits<float>::lowest() * shrink);
    // If the max is large, rounding down could let in an entry that is far too unlikely.
    return (nearest - row_max * shrink < gap ? value_of(key_of(nearest) + 1) : nearest) / shrink;
  }
};

// Sums the weights of the entries whose keys are in a range, in bins of equal width from the top of
// the range down.
class Histogram {
 public:
  // There are about as many bins as entries, so that a short row does not pay for the bins of a
  // long one.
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
    // Entries outside the range go past the last bin, where each lane has a place of its own.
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

  // Narrows the range to the bin in which the weight, summed from the top, reaches `wanted`, and
  // subtracts the weight above that bin from `wanted`. If rounding leaves the total short, the
  // range narrows to the last bin that has any weight.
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

  // These are the least and the greatest distance that an entry has had below the top of the range.
  Bits<float> nearest_ = splat(UINT32_MAX);
  Bits<float> farthest_{};

  double weights_[(1 << kMostBits) + kWidth];
};

// Returns the largest entry such that the entries at or above it weigh goal(total), where `total`
// is the weight of those from `cutoff` up. If the goal is NaN, the cutoff stays as it is.
template <class S, class Weigh, class Goal>
float raise_cutoff(Candidates<S>& candidates, float cutoff, float row_max, Weigh weigh, Goal goal) {
  int32_t least = key_of(cutoff);
  int32_t most = key_of(row_max);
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

// Tracks which of the entries so far has the highest score plus Gumbel noise.
class GumbelMax {
 public:
  // The noise lies between -4.5 and 16, and the row max scores 0. So an entry whose score is below
  // this cannot win.
  static constexpr double kHopeless = -21;

  GumbelMax(Settings settings, Scores scores, float cutoff)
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
  // Since -log(u) is at least 1 - u, an entry can take the lead only if exp(score - best) > 1 - u.
  // The test here leaves room for rounding. Few entries pass it, and only they need the logarithms.
  void enter(const Entries& entries, size_t i, V u) {
    const V x = load<float>(entries.values + i);
    const V score = scores_.of(x);
    const auto may_win = (x >= cutoff_) & (exp(score - (best_ - 0x1p-10f)) > 1 - u);
    if (__builtin_expect(any(may_win), false)) settle(may_win, score, u, entries.positions + i);
  }

  [[gnu::noinline]] void settle(Ints<float> may_win, V score, V u, const uint32_t* positions) {
    const V totals = score - log(-log(larger(u, splat(Limits<float>::min()))));
    for (size_t lane = 0; lane < kWidth; ++lane) {
      if (!may_win[lane] || totals[lane] <= best_) continue;
      best_ = totals[lane];
      winner_ = positions[lane];
    }
  }

  uint64_t first_;
  uint64_t key_;
  Scores scores_;
  float cutoff_;
  float best_ = -5;  // The row max always does better than this.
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
  const float row_max = candidates.row_max() + 0.0f;
  const bool valid =
      temperature >= 0 && temperature < kHighest<float> && top_p == top_p && min_p == min_p;
  if (!valid || !(row_max > kLowest<float>)) return {row_max, kNaN, -1};
  if (temperature == 0) return {row_max, row_max, candidates.first_position(row_max)};

  const Scores scores{row_max, temperature};
  float cutoff = Limits<float>::lowest();
  if (top_k > 0 && top_k < row.length) {
    // This first cutoff usually leaves so few candidates that no later pass has to read the row.
    cutoff = larger(cutoff, candidates.reached_by(top_k + 1));
    cutoff = raise_cutoff(
        candidates, cutoff, row_max, [](V) { return splat(1.0f); },
        [k = static_cast<double>(top_k)](double count) { return k < count ? k : kNaN; });
  }
  if (top_p <= 0) {
    cutoff = row_max;
  } else if (top_p < 1) {
    cutoff = raise_cutoff(
        candidates, cutoff, row_max, [scores](V x) { return exp(scores.of(x)); },
        [top_p](double mass) { return top_p * mass; });
  }
  cutoff = larger(cutoff, scores.reaching(min_p));

  GumbelMax gumbel_max(settings, scores, cutoff);
  const auto least =
      static_cast<float>(larger<double>(cutoff, row_max + GumbelMax::kHopeless * temperature));
  candidates.scan(least, row_max, [&](const Entries& entries) { gumbel_max.add(entries); });
  return {row_max, cutoff, gumbel_max.winner()};
}

}  // namespace

SampleKernel select_sample(DType dtype) {
  if (dtype == DType::kF16) return sample<F16>;
  return dtype == DType::kBF16 ? sample<BF16> : sample<float>;
}

}  // namespace jmo::cpu::JMO_ISA
