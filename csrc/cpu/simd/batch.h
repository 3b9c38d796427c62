// Presents a tile to an operator as batches of a few vectors, whatever its element type, its mask
// and its direction.
#pragma once

#include "csrc/cpu/kernels.h"
#include "csrc/cpu/simd/elements.h"

namespace jmo::cpu::JMO_ISA {

static_assert(kVectorBytes <= kCacheLine, "the traversal aligns states to cache lines");

// Describes a tile whose elements have the type S, and whose arithmetic is done in T. Its mask has
// entries of the type M, which is void if there is no mask.
template <class T, class S, class M, bool kIsRows>
struct Format {
  using Lane = T;
  using Element = S;
  using Mask = M;
  static constexpr bool kMasked = !std::is_void_v<M>;
  static constexpr bool kRows = kIsRows;
};

// A batch is some vectors at successive steps, from (line, step) on. Along a row, a vector holds
// adjacent steps of one line. Down columns, a vector holds one step of adjacent lines.
//
// A full batch has kBatch vectors, and checks no bounds. A batch at an edge stops before the step
// `end`, and keeps its loads and stores in bounds.
template <class F, bool kEdge>
class Batch {
  using T = typename F::Lane;
  using S = typename F::Element;
  using V = Vec<T>;
  static constexpr size_t kVectorSteps = F::kRows ? kLanes<T> : 1;
  static constexpr bool kRagged = kEdge && F::kRows;

 public:
  static constexpr size_t kSteps = kBatch * kVectorSteps;
  static constexpr bool kAllLive = !F::kMasked && !kRagged;

  Batch(const Tile& tile, size_t line, size_t step, size_t end = 0)
      : tile_(tile), line_(line), step_(step), end_(end) {}

  V input(int i) const { return fetch(tile_.input, i); }
  V tangent(int i) const { return fetch(tile_.tangent, i); }

  // Returns the mask's entries, which are zero in the lanes that it hides.
  auto mask(int i) const {
    using Entry = std::conditional_t<std::is_floating_point_v<typename F::Mask>, T, IntLike<T>>;
    const size_t at = offset(i, tile_.mask_stride);
    const auto* source = static_cast<const typename F::Mask*>(tile_.mask) + at;
    return kEdge ? load_up_to<Entry>(source, tile_.mask_readable - at) : load<Entry>(source);
  }

  // Returns `value` in the lanes where vector i is live, and `dead` in the others.
  template <class U>
  U if_live(int i, U value, LaneOf<U> dead) const {
    if constexpr (F::kMasked) value = select(mask(i) == 0, splat(dead), value);
    if constexpr (kRagged) {
      value = select(iota<T>() < static_cast<IntLike<T>>(end_ - step(i)), value, splat(dead));
    }
    return value;
  }

  V input_or(int i, T dead) const { return if_live(i, input(i), dead); }

  // Lines up a part of the state with the lanes of vector i. Here they already match. In ShortRows
  // a vector lies within one row, so that row's lane is copied to all the others.
  template <class Struct>
  const Struct& of_line(int, const Struct& lines) const {
    return lines;
  }

  // The positions of the elements of vector i are span() * kSpan + offset_in_span(i).
  IntLike<T> span() const { return tile_.position >> kSpanBits; }
  Ints<T> offset_in_span(int i) const {
    const auto first = static_cast<IntLike<T>>(tile_.position % kSpan + step_);
    return first + ((F::kRows ? iota<T>() : Ints<T>{}) + static_cast<int>(i * kVectorSteps));
  }

  // Combines term(0), term(1) and so on, in order. A full batch uses a tree, which keeps the
  // rounding errors and the latency low.
  template <class Combine, class Term>
  auto reduce(Combine combine, Term term) const {
    if constexpr (kEdge) {
      auto result = term(0);
      for (int i = 1; step(i) < end_; ++i) result = combine(result, term(i));
      return result;
    } else {
      return tree<0, kBatch>(combine, term);
    }
  }

  V live_count() const {
    return reduce(kPlus, [&](int i) { return if_live(i, splat(T(1)), 0); });
  }

  // Prefetches from `data`, `ahead` elements past the place of the batch's first vector.
  [[gnu::always_inline]] void prefetch_vector(const void* data, size_t ahead) const {
    prefetch(data, (offset(0, tile_.stride) + ahead) * sizeof(S));
  }

  // Prefetches from the same place, but as many consecutive bytes as a full batch holds.
  [[gnu::always_inline]] void prefetch_batch(const void* data, size_t ahead) const {
    // All the addresses come from one pointer, or Clang would give each cache line a register of
    // its own.
    const auto* first = reinterpret_cast<const char*>(
        reinterpret_cast<uintptr_t>(data) + (offset(0, tile_.stride) + ahead) * sizeof(S));
#pragma GCC unroll 8
    for (size_t bytes = 0; bytes < kBatch * kLanes<T> * sizeof(S); bytes += kCacheLine) {
      __builtin_prefetch(first + bytes);
    }
  }

  void write(int i, V value) const {
    S* target = static_cast<S*>(tile_.output) + offset(i, tile_.stride);
    if constexpr (kEdge) {
      store_up_to(target, value, F::kRows ? end_ - step(i) : tile_.lines - line_);
    } else {
      store(target, value);
    }
  }

 private:
  size_t step(int i) const { return step_ + i * kVectorSteps; }

  size_t offset(int i, size_t stride) const {
    return F::kRows ? line_ * stride + step(i) : step(i) * stride + line_;
  }

  V fetch(const void* data, int i) const {
    const size_t at = offset(i, tile_.stride);
    const S* source = static_cast<const S*>(data) + at;
    return kEdge ? load_up_to<T>(source, tile_.readable - at) : load<T>(source);
  }

  template <int kFirst, int kCount, class Combine, class Term>
  static auto tree(Combine combine, Term term) {
    if constexpr (kCount == 1) {
      return term(kFirst);
    } else {
      const auto left = tree<kFirst, kCount / 2>(combine, term);
      return combine(left, tree<kFirst + kCount / 2, kCount / 2>(combine, term));
    }
  }

  const Tile& tile_;
  size_t line_;
  size_t step_;
  size_t end_;
};

template <class F>
using FullBatch = Batch<F, false>;

template <class F>
using EdgeBatch = Batch<F, true>;

inline size_t live_steps(const Tile& tile, size_t row) {
  return tile.live_steps ? tile.live_steps[row] : tile.steps;
}

// Calls visit(batch) for each of the batches that cover a row from `step` to `end`.
template <class F, class Visit>
void for_each_batch(const Tile& tile, size_t row, size_t step, size_t end, Visit visit) {
  constexpr size_t kSteps = FullBatch<F>::kSteps;
  for (; step + kSteps <= end; step += kSteps) visit(FullBatch<F>(tile, row, step));
  if (step < end) visit(EdgeBatch<F>(tile, row, step, end));
}

// Calls visit(batch) for each of the batches that cover all the live steps of a row.
template <class F, class Visit>
void for_each_batch(const Tile& tile, size_t row, Visit visit) {
  for_each_batch<F>(tile, row, 0, live_steps(tile, row), visit);
}

// Calls visit(batch, vector, step) for each of the batches that cover a tile of columns. The last
// vector of a step may run past the tile's lines, but nothing uses the results of those lanes.
template <class F, class Visit>
void for_each_column_batch(const Tile& tile, Visit visit) {
  constexpr size_t kWidth = kLanes<typename F::Lane>;
  const size_t vectors = (tile.lines + kWidth - 1) / kWidth;
  // The hardware prefetcher follows one stream in each page. If several steps share a page, it
  // helps to prefetch the next batches in the order of their addresses.
  const bool interleaved = tile.stride * sizeof(typename F::Element) < 4096;
  for (size_t step = 0; step < tile.steps; step += kBatch) {
    const size_t last = step + kBatch - 1;
    const bool whole = last < tile.steps;
    if (whole && last * tile.stride + vectors * kWidth <= tile.readable &&
        (!F::kMasked || last * tile.mask_stride + vectors * kWidth <= tile.mask_readable)) {
      for (size_t i = 0; i < vectors; ++i) {
        const FullBatch<F> batch(tile, i * kWidth, step);
        if (interleaved)
          batch.prefetch_batch(tile.input, kBatch * tile.stride + (kBatch - 1) * i * kWidth);
        visit(batch, i, step);
      }
    } else {
      const size_t end = whole ? last + 1 : tile.steps;
      for (size_t i = 0; i < vectors; ++i)
        visit(EdgeBatch<F>(tile, i * kWidth, step, end), i, step);
    }
  }
}

// Writes `value` to the steps that follow a row's live steps.
template <class F>
void fill_dead_steps(const Tile& tile, size_t row, typename F::Lane value) {
  using T = typename F::Lane;
  using S = typename F::Element;
  if (!tile.live_steps) return;
  S elements[kLanes<T>];
  store(elements, splat(value));
  S* target = static_cast<S*>(tile.output) + row * tile.stride;
  size_t step = tile.live_steps[row];
  for (; step + kLanes<T> <= tile.steps; step += kLanes<T>) {
    std::memcpy(target + step, elements, sizeof elements);
  }
  copy_few<kLanes<T> / 2>(elements, target + step, tile.steps - step);
}

}  // namespace jmo::cpu::JMO_ISA
