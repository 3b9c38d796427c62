// Top-k on the CPU. The kernel walks along a row once, and keeps only the entries that reach a
// threshold, called the floor, which rises as it goes.
#include "csrc/cpu/families.h"
#include "csrc/cpu/top_k/keys.h"

namespace jmo::cpu::JMO_ISA {
namespace {

// After a look this far ahead, the elements are still in the cache for the walk.
constexpr size_t kStretchBytes = 64 << 10;

template <class Key>
class Selector {
 public:
  Selector(const Selection& task, Order<Key> order)
      : order_(order),
        k_(task.k),
        full_(larger(2 * k_, kGroup)),
        columns_((2 * k_ + kWidth - 1) / kWidth * kWidth),
        kept_{static_cast<Key*>(task.scratch), nullptr},
        maxima_(kept_.keys + Selection::room(k_)) {
    kept_.positions = reinterpret_cast<int32_t*>(maxima_ + Selection::room(k_));
  }

  // Selects from one row. A load may touch `readable` elements from the start of the row.
  void select(const Key* row, size_t length, size_t readable, Entries<Key> results) {
    count_ = 0;
    raise_floor(Limits<Key>::min());
    walk(row, length, readable);
    if (count_ > kGroup && count_ > k_) keep_best();
    const Entries<Key> spare = kept_ + larger(count_, kGroup);
    const Entries<Key> sorted = count_ > kGroup ? sort_by_bytes(kept_, spare, count_)
                                                : sort_by_counting(kept_, spare, count_);
    for (size_t i = 0; i < k_; ++i) results.set(i, order_(sorted.keys[i]), sorted.positions[i]);
  }

 private:
  using V = Vec<Key>;
  static constexpr size_t kWidth = kLanes<Key>;

  void walk(const Key* row, size_t length, size_t readable) {
    size_t seen = look_ahead(row, length);
    for (size_t first = 0; (first = next_group(row, first, length)) < length; first += kGroup) {
      take(row, first, smaller(kGroup, length - first), readable);
      // Once k entries have reached the floor, a later entry has to exceed it.
      if (count_ >= settled_at_ && !step_above_floor()) return;
      if (count_ < full_) continue;
      const Key reached = keep_best();
      raise_floor(larger(floor_, reached));
      if (floor_ == reached && !step_above_floor()) return;
      // Look ahead again, or else every entry of a rising row would pass the floor.
      const size_t next = first + kGroup;
      if (next >= seen && next < length) seen = next + look_ahead(row + next, length - next);
    }
  }

  void raise_floor(Key floor) {
    floor_ = floor;
    settled_at_ = count_ + k_;
  }

  // Raises the floor by one. Returns false if no key is higher than the floor.
  bool step_above_floor() {
    if (floor_ == Limits<Key>::max()) return false;
    raise_floor(floor_ + 1);
    return true;
  }

  // Raises the floor to a key that k of the next entries reach, and returns how many entries it
  // looked at. It views them as a matrix of 2k columns, and takes the k-th largest of the columns'
  // maxima.
  size_t look_ahead(const Key* from, size_t left) {
    constexpr size_t kRowsAtOnce = 4, kFewestRows = 32;
    const size_t stretch =
        smaller(left, larger(kStretchBytes / sizeof(Key), kFewestRows * columns_));
    const size_t last = stretch / columns_ * columns_;
    if (last == 0) return stretch;
    for (size_t first = 0; first < last; first += kRowsAtOnce * columns_) {
      for (size_t column = 0; column < columns_; column += kWidth) {
        V max = first ? read<V>(maxima_ + column) : splat(Limits<Key>::min());
#pragma GCC unroll 4
        for (size_t i = 0; i < kRowsAtOnce; ++i) {
          const size_t start = smaller(first + i * columns_, last - columns_);
          max = larger(max, order_(read<V>(from + start + column)));
        }
        std::memcpy(maxima_ + column, &max, sizeof max);
      }
    }
    if (const Key reached = threshold(maxima_, columns_, k_); reached > floor_)
      raise_floor(reached);
    return stretch;
  }

  // Skips the whole groups that stay below the floor, and returns where the next group starts.
  size_t next_group(const Key* row, size_t first, size_t length) const {
    const V flip = splat(order_.flip_near(floor_)), floor = splat(floor_);
    for (; first + kGroup <= length; first += kGroup) {
      V max = read<V>(row + first) ^ flip;
#pragma GCC unroll 32
      for (size_t i = kWidth; i < kGroup; i += kWidth) {
        max = larger(max, read<V>(row + first + i) ^ flip);
      }
      if (Isa::lane_bits(max >= floor)) break;
    }
    return first;
  }

  void take(const Key* row, size_t first, size_t count, size_t readable) {
    const Key* group = row + first;
    Key padded[kGroup];
    if (first + kGroup > readable) {
      std::memset(padded, 0, sizeof padded);
      group = static_cast<const Key*>(std::memcpy(padded, group, count * sizeof(Key)));
    }
    const Key flip = order_.flip_near(floor_), floor = floor_;
    const auto reaches = [=](V bits) { return (bits ^ flip) >= floor; };
    uint64_t chosen =
        count == kGroup ? passing(group, kGroup, reaches) : passing(group, count, reaches);
    // The loop uses local copies, because the compiler must assume that a store of keys could
    // change any member.
    const Entries<Key> kept = kept_;
    const Order<Key> order = order_;
    const size_t settled_at = settled_at_;
    size_t end = count_;
    for (; chosen != 0; chosen &= chosen - 1) {
      const size_t i = __builtin_ctzll(chosen);
      const Key key = order(read<Key>(group + i));
      kept.set(end, key, first + i);
      end += (end < settled_at) | (key > floor);
    }
    count_ = end;
  }

  // Drops all but the best k entries, and returns a key that they all reach.
  Key keep_best() {
    const Entries<Key> kept = kept_;
    const size_t count = count_;
    const Key least = threshold(kept.keys, count, k_);
    size_t ties = k_ - count_passing(kept.keys, count, [least](V x) { return x > least; });
    for (size_t i = 0, end = 0; i < count; ++i) {
      const Key key = kept.keys[i];
      const bool takes_tie = (key == least) & (ties > 0);
      kept.set(end, key, kept.positions[i]);
      end += (key > least) | takes_tie;
      ties -= takes_tie;
    }
    count_ = k_;
    return least;
  }

  const Order<Key> order_;
  const size_t k_;
  const size_t full_;     // Once this many entries are kept, the worst are dropped.
  const size_t columns_;  // A look ahead has this many columns.
  Entries<Key> kept_;     // These entries are in the order of the row.
  Key* const maxima_;

  size_t count_;
  Key floor_;
  size_t settled_at_;  // At this count, k entries will have reached the floor.
};

template <class Key>
[[gnu::flatten]] void select_rows(const Selection& task, Kind kind) {
  Selector<Key> selector(task, {kind == Kind::kFloat ? Limits<Key>::max() : Key(0),
                                kind == Kind::kUnsigned ? Limits<Key>::min() : Key(0)});
  const auto* input = static_cast<const Key*>(task.input);
  const Entries<Key> results = {static_cast<Key*>(task.values), task.positions};
  for (size_t row = 0; row < task.rows; ++row) {
    selector.select(input + row * task.length, task.length, (task.rows - row) * task.length,
                    results + row * task.k);
  }
}

}  // namespace

void top_k(const Selection& task) {
  const DTypeInfo& type = kDTypes[static_cast<size_t>(task.dtype)];
  if (type.bytes == 1) return select_rows<int8_t>(task, type.kind);
  if (type.bytes == 2) return select_rows<int16_t>(task, type.kind);
  if (type.bytes == 4) return select_rows<int32_t>(task, type.kind);
  select_rows<int64_t>(task, type.kind);
}

}  // namespace jmo::cpu::JMO_ISA
