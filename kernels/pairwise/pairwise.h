// The kernels that reduce a formula over all the columns, for each row.
//
// Each thread keeps a few rows and their states in registers. The threadgroup stages a tile of
// columns in its memory, and each thread then takes its rows past them. If there are few rows,
// `C::lanes` threads share them, and take turns at the columns.
#pragma once

#include "kernels/pairwise/operators.h"
#include "kernels/pairwise/params.h"

namespace jmo {

struct PairMemory {
  const device uchar* rows;
  const device uchar* columns;
  const device uchar* tables;
  Selected out;
  device uchar* workspace;
  threadgroup uchar* shared;
};

// Says which rows a band has, and where their results and their parts' states go.
template <typename C>
struct Band {
  ulong entry;
  ulong first_row;
  uint number;  // It counts from the first band in the workspace.

  static inline Band at(constant PairwiseParams& p, uint number) {
    const ulong band = p.first_band + number;
    return {band / p.entry_bands, band % p.entry_bands * C::band_rows, number};
  }

  // A line is one result of one row. Here lines count from the band's first.
  inline bool has(constant PairwiseParams& p, uint line) const {
    return first_row + line / C::results < p.rows;
  }

  inline ulong output(constant PairwiseParams& p, uint line) const {
    const ulong row = entry * p.rows + first_row + line / C::results;
    return row * C::all_results + C::first_result + line % C::results;
  }

  inline ulong saved(constant PairwiseParams& p, uint part, uint line) const {
    return (ulong(number) * p.parts + part) * (C::band_rows * C::results) + line;
  }
};

template <typename Words, int N>
inline Array<typename Words::Bits, N> load_words(const device uchar* base, ulong first) {
  Array<typename Words::Bits, N> words;
#pragma unroll
  for (int i = 0; i < N; ++i) words.at[i] = load_pack<Words, 1>(base, first + i).get(0);
  return words;
}

template <typename C, typename Formula, typename Op>
struct Pairwise {
  using Words = typename C::Words;
  using Word = typename Words::Bits;
  using V = typename C::Input::Value;
  using Merger = typename Op::Merger;
  using State = typename Merger::State;
  using Column = Pack<Words, C::column_pitch>;

  static_assert(C::band_rows == C::threads / C::lanes * C::rows, "the planner's band");
  static_assert(sizeof(State) <= C::state_bytes, "the planner's workspace");

  // What a thread holds while it walks.
  struct Held {
    Array<Word, C::row_fields> rows[C::rows];
    Array<Word, C::shared_fields> shared;
    const device uchar* tables;
    typename Op::Walking states[C::rows][C::results];
  };

  // Each thread copies up to 16 bytes at a time, so it has several loads in flight. The padding of
  // each column repeats its last field.
  static inline void stage(PairMemory m, ulong first_word, uint count, uint tid) {
    constexpr int width = alignof(Column) / sizeof(Word), packs = C::column_pitch / width;
    using Words16 = Pack<Words, width>;
    threadgroup Words16* tile = reinterpret_cast<threadgroup Words16*>(m.shared);
    for (uint i = tid; i < count * packs; i += C::threads) {
      const ulong column = first_word + i / packs * C::column_fields;
      Words16 pack;
#pragma unroll
      for (int k = 0; k < width; ++k) {
        const uint field = smaller(i % packs * width + k, uint(C::column_fields - 1));
        pack.words[k] = load_pack<Words, 1>(m.columns, column + field).get(0);
      }
      tile[i] = pack;
    }
  }

  // Folds in N of this lane's columns. The first is at `place` in the tile, and has that position.
  template <int N>
  static inline void take(thread Held& held, const threadgroup Column* tile, uint place,
                          uint position) {
    PairRun<V, N, C::lanes> runs[C::rows][C::results];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Column packed = tile[place + i * C::lanes];
      Array<Word, C::column_fields> column;
#pragma unroll
      for (int f = 0; f < C::column_fields; ++f) column.at[f] = packed.get(f);
#pragma unroll
      for (int r = 0; r < C::rows; ++r) {
        const auto terms =
            Formula::at(held.rows[r], column, held.shared, {held.tables, held.tables});
#pragma unroll
        for (int k = 0; k < C::results; ++k) {
          runs[r][k].values.at[i] = terms.at[2 * k];
          runs[r][k].factors.at[i] = terms.at[2 * k + 1];
          runs[r][k].first = position;
        }
      }
    }
#pragma unroll
    for (int r = 0; r < C::rows; ++r) {
#pragma unroll
      for (int k = 0; k < C::results; ++k) {
        held.states[r][k] = Op::fold(held.states[r][k], runs[r][k]);
      }
    }
  }

  // Only real columns are ever given to the formula, so nothing needs a mask.
  static inline void take_tile(thread Held& held, PairMemory m, uint first, uint count, uint lane) {
    const threadgroup Column* tile = reinterpret_cast<const threadgroup Column*>(m.shared);
    uint place = lane;
    for (; place + (C::run - 1) * C::lanes < count; place += C::run * C::lanes) {
      take<C::run>(held, tile, place, first + place);
    }
    if (C::run > 1) {
      for (; place < count; place += C::lanes) take<1>(held, tile, place, first + place);
    }
#pragma unroll
    for (int r = 0; r < C::rows; ++r) {
#pragma unroll
      for (int k = 0; k < C::results; ++k) held.states[r][k] = Op::settle(held.states[r][k]);
    }
  }

  static inline uint row_in_band(uint tid, int r) {
    return r * (C::threads / C::lanes) + tid / C::lanes;
  }

  static inline void run(PairMemory m, constant PairwiseParams& p, uint group, uint tid) {
    const Band<C> band = Band<C>::at(p, group / p.parts);
    const uint part = group % p.parts, lane = tid % C::lanes;

    Held held;
    held.tables = m.tables + band.entry * p.table_stride * sizeof(Word);
    if (C::has_shared) held.shared = load_words<Words, C::shared_fields>(held.tables, 0);
#pragma unroll
    for (int r = 0; r < C::rows; ++r) {
      // A thread that has no row repeats the last one.
      const ulong row = smaller(band.first_row + row_in_band(tid, r), p.rows - 1);
      held.rows[r] =
          load_words<Words, C::row_fields>(m.rows, band.entry * p.row_stride + row * C::row_fields);
#pragma unroll
      for (int k = 0; k < C::results; ++k) held.states[r][k] = Op::start();
    }

    const ulong first_tile = C::has_legs ? p.first_tile : 0;
    for (uint done = 0, tile = 0; done < p.part_tiles; ++done) {
      const ulong first = (first_tile + ulong(part) * p.part_tiles + tile) * C::tile;
      tile += p.tile_step;
      tile -= tile < p.part_tiles ? 0 : p.part_tiles;
      if (first >= p.columns) continue;
      const uint count = smaller(p.columns - uint(first), uint(C::tile));
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      stage(m, band.entry * p.column_stride + first * C::column_fields, count, tid);
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      take_tile(held, m, uint(first), count, lane);
    }

#pragma unroll
    for (int r = 0; r < C::rows; ++r) {
#pragma unroll
      for (int k = 0; k < C::results; ++k) {
        const State state = merge_lanes<1, C::lanes>(Merger(), Op::state_of(held.states[r][k]));
        const uint line = row_in_band(tid, r) * C::results + k;
        if (lane != 0 || !band.has(p, line)) continue;
        if (first_tile > 0) {
          const ulong at = band.saved(p, part, line);
          const State earlier = reinterpret_cast<const device State*>(m.workspace)[at];
          put(m.workspace, at, Merger().merge(earlier, state));
        } else if (C::split) {
          put(m.workspace, band.saved(p, part, line), state);
        } else {
          Op::write(m.out, band.output(p, line), state);
        }
      }
    }
  }
};

// Merges the parts' states in a fixed order. `C::lanes` threads share each line.
template <typename C, typename Op>
struct MergeParts {
  using Merger = typename Op::Merger;
  using State = typename Merger::State;

  static inline void run(PairMemory m, constant PairwiseParams& p, uint group, uint tid) {
    const uint lines = C::band_rows * C::results, lane = tid % C::lanes;
    const uint index = group * (C::threads / C::lanes) + tid / C::lanes, line = index % lines;
    const Band<C> band = Band<C>::at(p, index / lines);
    const bool exists = band.number < p.bands && band.has(p, line);
    const device State* saved = reinterpret_cast<const device State*>(m.workspace);
    State state = Merger().identity();
    for (uint part = lane; exists && part < p.parts; part += C::lanes) {
      const State other = saved[band.saved(p, part, line)];
      state = Merger().merge(state, other);
    }
    state = merge_lanes<1, C::lanes>(Merger(), state);
    if (exists && lane == 0) Op::write(m.out, band.output(p, line), state);
  }
};

}  // namespace jmo
