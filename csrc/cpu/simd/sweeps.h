// The sweeps, which are the loops that apply an operator to a tile or to an array of states. Each
// is flattened, so that the operator and the batch compile to straight-line code. Each also works
// on a local copy of the Tile struct, so that the compiler can tell that no store changes it.
#pragma once

#include "csrc/cpu/simd/batch.h"

namespace jmo::cpu::JMO_ISA {

// A sweep along rows prefetches this far ahead, which gains up to a third outside the cache.
inline constexpr size_t kPrefetchBytes = 4096;

template <class Op>
using StateOf = typename Op::State;

template <class Op>
[[gnu::flatten]] void start(void* states, size_t count, const void*) {
  for (size_t i = 0; i < count; ++i) static_cast<StateOf<Op>*>(states)[i] = Op::start();
}

template <class Op, bool kRows>
[[gnu::flatten]] void start_scaled(void* states, size_t count, const void* scales) {
  using T = typename Op::Lane;
  const T* scale = static_cast<const T*>(scales);
  for (size_t i = 0; i < count; ++i) {
    static_cast<StateOf<Op>*>(states)[i] =
        Op::start(kRows ? splat(scale[i]) : load<T>(scale + i * kLanes<T>));
  }
}

template <class Op, class F>
[[gnu::flatten]] void accumulate(const Tile& shared, void* states) {
  const Tile tile = shared;
  auto* state = static_cast<StateOf<Op>*>(states);
  if constexpr (F::kRows) {
    for (size_t row = 0; row < tile.lines; ++row) {
      StateOf<Op> seen = state[row];
      for_each_batch<F>(tile, row, [&](const auto& batch) {
        batch.prefetch_batch(tile.input, kPrefetchBytes / sizeof(typename F::Element));
        seen = Op::fold(seen, batch);
      });
      state[row] = seen;
    }
  } else {
    for_each_column_batch<F>(
        tile, [&](const auto& batch, size_t i, size_t) { state[i] = Op::fold(state[i], batch); });
  }
}

template <class Op>
[[gnu::flatten]] void merge(void* states, const void* later, size_t count) {
  auto* state = static_cast<StateOf<Op>*>(states);
  for (size_t i = 0; i < count; ++i) {
    state[i] = Op::merge(state[i], static_cast<const StateOf<Op>*>(later)[i]);
  }
}

// Packs two states into one that holds kRows rows, by merging neighbouring runs of lanes. Shuffles
// are cheapest within 16 bytes, so only the last rounds move lanes further than that.
template <class T, size_t kRows, class State, class Merge>
State pack_rows(const State& a, const State& b, Merge merge) {
  constexpr size_t kNear = 16 / sizeof(T);
  constexpr size_t kBlock = kRows <= kNear ? kNear : kLanes<T>, kRun = kRows <= kNear ? 1 : kNear;
  return merge(alternate_fields<T, kBlock, kRun, 0>(a, b),
               alternate_fields<T, kBlock, kRun, 1>(a, b));
}

// Turns one state for each row into one lane for each row. That costs one merge for each row in
// all, and no merge waits for the one before it.
template <class Op, size_t kRows = 2>
[[gnu::flatten]] void merge_lanes(void* states, size_t count) {
  using T = typename Op::Lane;
  auto* state = static_cast<StateOf<Op>*>(states);
  const auto merge = [](const auto& a, const auto& b) { return Op::merge(a, b); };
  for (size_t i = 0; i < count; i += 2) {
    state[i / 2] = pack_rows<T, kRows>(state[i], state[i + 1 < count ? i + 1 : i], merge);
  }
  if constexpr (kRows < kLanes<T>) merge_lanes<Op, 2 * kRows>(states, (count + 1) / 2);
}

template <class Op>
[[gnu::flatten]] void finish_values(const void* states, size_t lines, const Results& results) {
  using T = typename Op::Lane;
  const auto* state = static_cast<const StateOf<Op>*>(states);
  const T correction = static_cast<T>(results.correction);
  T* values = static_cast<T*>(results.values);
  for (size_t line = 0; line < lines; line += kLanes<T>) {
    store_up_to(values + line, Op::finish(*state++, correction), lines - line);
  }
}

template <class Op, class Index>
void finish_positions(const void* states, size_t lines, Index* positions) {
  constexpr size_t kWidth = kLanes<typename Op::Lane>;
  const auto* state = static_cast<const StateOf<Op>*>(states);
  for (size_t line = 0; line < lines; line += kWidth, ++state) {
    Index found[kWidth];
    for (size_t i = 0; i < kWidth; ++i) found[i] = Op::template position<Index>(*state, i);
    if (line + kWidth <= lines) {
      std::memcpy(positions + line, found, sizeof found);
    } else {
      copy_few<kWidth / 2>(found, positions + line, lines - line);
    }
  }
}

template <class Op>
[[gnu::flatten]] void finish_indexed(const void* states, size_t lines, const Results& results) {
  if (results.values) finish_values<Op>(states, lines, results);
  if (results.index == DType::kS32) {
    finish_positions<Op>(states, lines, static_cast<int32_t*>(results.positions));
  } else {
    finish_positions<Op>(states, lines, static_cast<int64_t*>(results.positions));
  }
}

template <class Op>
[[gnu::flatten]] void finish_lines(const void* states, size_t lines, const Results& results) {
  static_assert(sizeof(typename Op::Line) <= sizeof(StateOf<Op>));
  for (size_t i = 0; i * kLanes<typename Op::Lane> < lines; ++i) {
    static_cast<typename Op::Line*>(results.values)[i] =
        Op::finish(static_cast<const StateOf<Op>*>(states)[i]);
  }
}

template <class Op, class B>
auto output_vector(const typename Op::Line& line, const B& batch) {
  return batch.if_live(0, Op::output(line, batch), Op::kDead);
}

// Writes `count` whole vectors. Rounding to half precision gets a loop of its own. Appended to an
// exponential, it would make a chain of instructions too long for the processor to overlap with the
// next.
template <class Op, class F, class LineAt, class BatchAt>
void write_vectors(size_t count, LineAt line_at, BatchAt batch_at) {
  if constexpr (kIsHalf<typename F::Element>) {
    constexpr size_t kRun = 32;
    Vec<typename F::Lane> run[kRun];
    for (size_t first = 0; first < count; first += kRun) {
      const size_t end = first + kRun < count ? first + kRun : count;
      for (size_t i = first; i < end; ++i)
        run[i - first] = output_vector<Op>(line_at(i), batch_at(i));
      for (size_t i = first; i < end; ++i) batch_at(i).write(0, run[i - first]);
    }
  } else {
    for (size_t i = 0; i < count; ++i) {
      const auto batch = batch_at(i);
      batch.write(0, output_vector<Op>(line_at(i), batch));
    }
  }
}

// Writes one row, whose `line` has the same values in every lane.
template <class Op, class F>
void write_row(const Tile& tile, size_t row, const typename Op::Line line) {
  using T = typename Op::Lane;
  const size_t end = live_steps(tile, row);
  write_vectors<Op, F>(
      end / kLanes<T>, [&](size_t) -> auto& { return line; },
      [&](size_t i) { return FullBatch<F>(tile, row, i * kLanes<T>); });
  if (const size_t rest = end % kLanes<T>) {
    const EdgeBatch<F> batch(tile, row, end - rest, end);
    batch.write(0, output_vector<Op>(line, batch));
  }
  fill_dead_steps<F>(tile, row, Op::kDead);
}

template <class Op, class F>
[[gnu::flatten]] void write_rows(const Tile& shared, const void* values) {
  using T = typename Op::Lane;
  const Tile tile = shared;
  const auto* lines = static_cast<const typename Op::Line*>(values);
  for (size_t row = 0; row < tile.lines; ++row) {
    write_row<Op, F>(tile, row, splat_fields<T>(lines[row / kLanes<T>], row % kLanes<T>));
  }
}

template <class Op, class F>
[[gnu::flatten]] void write_columns(const Tile& shared, const void* values) {
  constexpr size_t kWidth = kLanes<typename Op::Lane>;
  const Tile tile = shared;
  const auto* lines = static_cast<const typename Op::Line*>(values);
  const size_t whole = tile.lines / kWidth;
  for (size_t step = 0; step < tile.steps; ++step) {
    write_vectors<Op, F>(
        whole, [&](size_t i) -> auto& { return lines[i]; },
        [&](size_t i) {
          const FullBatch<F> batch(tile, i * kWidth, step);
          batch.prefetch_vector(tile.input, 2 * tile.stride);
          batch.prefetch_vector(tile.output, 2 * tile.stride);
          return batch;
        });
    if (whole * kWidth < tile.lines) {
      const EdgeBatch<F> batch(tile, whole * kWidth, step, step + 1);
      batch.write(0, output_vector<Op>(lines[whole], batch));
    }
  }
}

}  // namespace jmo::cpu::JMO_ISA
