// Picks out the entries of a row that lie in a range, so that sampling's costly arithmetic sees
// only those.
#pragma once

#include "csrc/cpu/kernels.h"
#include "csrc/cpu/simd/elements.h"

namespace jmo::cpu::JMO_ISA {

// Holds some of a row's entries, in order.
struct Entries {
  static constexpr size_t kCapacity = 2048;
  // This many entries are tested together, with a bit of one word for each.
  static constexpr size_t kGroup = 32;
  static constexpr size_t kPadding = 4 * kLanes<float> > kGroup ? 4 * kLanes<float> : kGroup;

  size_t count;

  // The entries are followed by padding of -inf, so that they can be read a few vectors at a time.
  float values[kCapacity + kPadding];
  uint32_t positions[kCapacity + kPadding];
};

template <class S>
class Candidates {
 public:
  explicit Candidates(const Row& row) : input_(static_cast<const S*>(row.input)), row_(row) {}

  // Returns the largest entry, or NaN if the row holds one.
  float row_max() const {
    Group maxima;
    for (V& row_max : maxima) row_max = splat(kLowest<float>);
    for_each_group([&](size_t, const Group& group) {
#pragma GCC unroll 8
      for (size_t i = 0; i < kVectors; ++i) maxima[i] = maximum(group[i], maxima[i]);
    });
    for (size_t i = 1; i < kVectors; ++i) maxima[0] = maximum(maxima[0], maxima[i]);
    return across_lanes(maxima[0], kMaximum)[0];
  }

  // Returns a value that at least `count` entries reach, which is the least of the maxima of
  // `count` stretches of the row. The row must hold no NaN.
  float reached_by(size_t count) const {
    const size_t stretch = row_.length / kGroup / count * kGroup;
    if (stretch == 0) return kLowest<float>;
    float least = kHighest<float>;
    for (const S* source = input_; source < input_ + count * stretch; source += stretch) {
      V row_max = splat(kLowest<float>);
      for (size_t i = 0; i < stretch; i += 2 * kWidth) {
        row_max =
            larger(row_max, larger(load<float>(source + i), load<float>(source + i + kWidth)));
      }
      least = smaller(least, across_lanes(row_max, kLarger)[0]);
    }
    return least;
  }

  // Returns the first position of a value that the row holds.
  int32_t first_position(float value) const {
    int32_t position = -1;
    for_each_group([&](size_t first, const Group& group) {
      if (position >= 0) return;
      if (const uint32_t equal = within(group, value, value))
        position = first + __builtin_ctz(equal);
    });
    return position;
  }

  // Calls visit(entries) for batches that together hold every entry from `least` to `most`, where
  // `least` is not -inf. The batches may hold other entries too, because once a whole range has
  // fitted in one batch, that batch is reused for any range within it.
  template <class Visit>
  void scan(float least, float most, Visit visit) {
    if (holds(least, most)) return visit(entries_);
    bool whole = true;
    size_t count = 0;
    for_each_group([&](size_t first, const Group& group) {
      const uint32_t chosen = within(group, least, most);
      if (chosen == 0) return;
      if (count + kGroup > Entries::kCapacity) {
        visit(with_padding(count));
        count = 0;
        whole = false;
      }
      count = append(count, first, group, chosen);
    });
    visit(with_padding(count));
    least_ = whole ? least : kHighest<float>;
    most_ = whole ? most : kLowest<float>;
  }

  // Returns the most entries that a scan of this range could visit.
  size_t bound(float least, float most) const {
    return holds(least, most) ? entries_.count : row_.length;
  }

 private:
  using V = Vec<float>;
  static constexpr size_t kGroup = Entries::kGroup;
  static constexpr size_t kWidth = kLanes<float>;
  static constexpr size_t kVectors = kGroup / kWidth;
  using Group = V[kVectors];

  bool holds(float least, float most) const { return least_ <= least && most <= most_; }

  // Calls visit(position, group) for each group of entries in the row. The last group is padded
  // with -inf.
  template <class Visit>
  void for_each_group(Visit visit) const {
    const S* const input = input_;
    const size_t length = row_.length;
    S padded[kGroup];
    for (size_t first = 0; first < length; first += kGroup) {
      const S* source = input + first;
      if (__builtin_expect(length - first < kGroup, false)) {
        for (size_t i = 0; i < kGroup; i += kWidth) store(padded + i, splat(kLowest<float>));
        copy_few<kGroup / 2>(source, padded, length - first);
        source = padded;
      }
      Group group;
#pragma GCC unroll 8
      for (size_t i = 0; i < kVectors; ++i) group[i] = load<float>(source + i * kWidth);
      visit(first, group);
    }
  }

  // Returns a bit for each entry of the group that is in the range.
  static uint32_t within(const Group& group, float least, float most) {
    using B = Bits<float>;
    const B lane_bits = splat(1u) << bit_cast<B>(iota<float>());
    B bits{};
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) {
      bits |= bit_cast<B>(group[i] >= least) & bit_cast<B>(group[i] <= most) &
              (lane_bits << (i * kWidth));
    }
    return across_lanes(bits, [](B a, B b) { return a | b; })[0];
  }

  // Appends the chosen entries of a group, and returns the new count.
  size_t append(size_t count, uint32_t first, const Group& group, uint32_t chosen) {
    float all[kGroup];
    float* values = chosen == UINT32_MAX ? entries_.values + count : all;
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) store(values + i * kWidth, group[i]);
    if (chosen == UINT32_MAX) {
      for (uint32_t i = 0; i < kGroup; ++i) entries_.positions[count + i] = first + i;
      return count + kGroup;
    }
    for (; chosen != 0; chosen &= chosen - 1, ++count) {
      const uint32_t i = __builtin_ctz(chosen);
      entries_.values[count] = all[i];
      entries_.positions[count] = first + i;
    }
    return count;
  }

  const Entries& with_padding(size_t count) {
    entries_.count = count;
    for (size_t i = count; i < count + Entries::kPadding; i += kWidth) {
      store(entries_.values + i, splat(kLowest<float>));
      store(entries_.positions + i, Bits<float>{});
    }
    return entries_;
  }

  const S* input_;
  const Row& row_;
  Entries entries_;

  // The batch in entries_ holds every entry of the row that is in this range.
  float least_ = kHighest<float>;
  float most_ = kLowest<float>;
};

}  // namespace jmo::cpu::JMO_ISA
