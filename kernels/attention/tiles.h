// Tiles of queries, keys and values, and their matrix products.
//
// In every attention kernel, a threadgroup keeps one tile, called its own tile, while the tiles of
// the other side pass it one step at a time. A tile is staged if it is copied to threadgroup memory
// before it is multiplied.
#pragma once

#include "kernels/attention/entry.h"
#include "kernels/prelude/matrix.h"

namespace jmo {

// A grid of blocks of sums that a SIMD group holds. A lane indexes its own elements by row and
// column.
template <int BlockRows, int Tall, int Wide>
struct Grid {
  static constant constexpr int per_block = BlockRows / 8;  // A lane has this many rows of a block.
  static constant constexpr int rows = per_block * Tall, columns = 4 * Wide;

  Sums<BlockRows> blocks[Tall][Wide];

  inline thread float& operator()(int row, int column) {
    const int square = row % per_block + column / 2 % 2 * per_block;
    return blocks[row / per_block][column / 4].at[2 * square + column % 2];
  }
};

// These two functions give the distance in the tile from a lane's first row or column to another of
// its rows or columns.
inline int row_offset(int row) { return row * 8; }
inline int column_offset(int column) { return column / 2 * 8 + column % 2; }

template <typename Monoid>
inline float combine_row(float x) {
  x = Monoid::combine(x, shuffle_xor(x, kRowLaneLowBit));
  return Monoid::combine(x, shuffle_xor(x, kRowLaneHighBit));
}

// The pairs of a query and a key that one SIMD group takes in a step. `queries` counts rows of
// Heads<C, Group>, starting at the head `head`.
struct Pairs {
  int head;
  Range queries;
  Range keys;
  uint mask_effect;
  // This points to the threadgroup's staged biases, which the passing tile's fields follow.
  const threadgroup uchar* staged;
};

// Addresses the vectors of `Group` adjacent heads in one batch entry, as the rows of one matrix.
// Each position has a row for each head, so the queries that share a key head meet it in one tile.
template <typename C, int Group>
struct Heads {
  ulong start;  // The offsets count elements.
  ulong stride;
  Range live;  // Rows outside this range read as zeros.

  static inline Heads at(ulong entry, int length, int heads, int head, Range positions) {
    const ulong stride = ulong(heads) * C::head_size;
    // An empty range may end so far below zero that multiplying it by Group would overflow.
    if (positions.is_empty()) positions = {};
    return {entry * ulong(length) * stride + ulong(head) * C::head_size, stride,
            Range{positions.first * Group, positions.end * Group}};
  }

  inline ulong offset(int row) const {
    return start + uint(row) / Group * stride + uint(row) % Group * ulong(C::head_size);
  }
};

// A view of rows in threadgroup memory, in which eight consecutive rows share no memory bank.
// Usually the rows are padded. For joint products they are cut into lines of 128 bytes instead, and
// the packs of each line are permuted. Either layout repeats after eight rows.
template <typename C>
struct StagedView {
  using E = typename C::Element;
  static constant constexpr bool staged = true;
  static constant constexpr int bytes = sizeof(typename E::Bits);
  static constant constexpr int pitch = C::padded_size * bytes + (C::joint ? 0 : 16);

  const threadgroup uchar* corner;

  static inline int offset(int row, int column) {
    if (!C::joint) return row * pitch + column * bytes;
    const uint line = uint(row) % 8, byte = uint(column) * bytes;
    return int((uint(row) - line) * pitch + byte / 128 * 1024 + line * 128 +
               (byte % 128 ^ line * 16));
  }

  inline const threadgroup uchar* address(int row, int column) const {
    return corner + offset(row, column);
  }

  inline StagedView from(int row, int column) const { return {address(row, column)}; }

  inline float at(int row, int column) const {
    return E::decode(*reinterpret_cast<const threadgroup typename E::Bits*>(address(row, column)));
  }

  inline Array<float, 2> pair(int row, int column) const {
    const Pack<E, 2> pack = *reinterpret_cast<const threadgroup Pack<E, 2>*>(address(row, column));
    return {{E::decode(pack.get(0)), E::decode(pack.get(1))}};
  }
};

// A view of rows that reads them straight from device memory.
template <typename C, int Group>
struct DirectView {
  using E = typename C::Element;
  static constant constexpr bool staged = false;

  const device uchar* array;
  Heads<C, Group> heads;
  int first_row;
  int first_column;

  inline DirectView from(int row, int column) const {
    return {array, heads, first_row + row, first_column + column};
  }

  template <int W>
  inline Pack<E, W> load(int row, int column) const {
    row += first_row;
    column += first_column;
    if (!heads.live.has(row) || (C::head_size < C::padded_size && column >= C::head_size))
      return {};
    return load_pack<E, W>(array, heads.offset(row) + ulong(column));
  }

  inline float at(int row, int column) const { return E::decode(load<1>(row, column).get(0)); }

  inline Array<float, 2> pair(int row, int column) const {
    if (C::width == 1) return {{at(row, column), at(row, column + 1)}};
    const Pack<E, 2> pack = load<2>(row, column);
    return {{E::decode(pack.get(0)), E::decode(pack.get(1))}};
  }
};

inline constexpr int power_of_two_from(int n) {
  int power = 1;
  while (power < n) power *= 2;
  return power;
}

// A tile of `Count` rows. It is staged if threadgroup memory has room for it.
template <typename C, int Count, bool Staged>
struct Tile {
  static constant constexpr int bytes = Count * StagedView<C>::pitch;

  template <int Group>
  static inline StagedView<C> view(DirectView<C, Group>, const threadgroup uchar* memory) {
    return {memory};
  }

  template <int Group>
  static inline void fetch(DirectView<C, Group> source, threadgroup uchar* memory, Worker worker) {
    if (source.heads.live.covers({source.first_row, source.first_row + Count})) {
      copy<true>(source, memory, worker.number());
    } else {
      copy<false>(source, memory, worker.number());
    }
  }

  template <bool Whole, int Group>
  static inline void copy(DirectView<C, Group> source, threadgroup uchar* memory, int number) {
    constexpr int threads = 32 * C::simdgroups, packs = C::padded_size / C::width;
    constexpr int lanes = power_of_two_from(packs) < threads ? power_of_two_from(packs) : threads;
    constexpr int together = threads / lanes, size = StagedView<C>::bytes;
    const int first_row = int(uint(number) / lanes), first_pack = int(uint(number) % lanes);
    const device uchar* from =
        source.array + source.heads.offset(source.first_row + first_row) * size;
    // A tile has many narrow packs, and unrolling their loop would take the compiler seconds.
    constexpr int unrolled = C::width * size == 16 ? Count : 1;
#pragma unroll unrolled
    for (int i = 0; i < Count; i += together) {
      const int row = first_row + i;
      if (Count % together != 0 && row >= Count) break;
      if (together % Group != 0)
        from = source.array + source.heads.offset(source.first_row + row) * size;
      const bool live = Whole || source.heads.live.has(source.first_row + row);
#pragma unroll
      for (int j = 0; j < packs; j += lanes) {
        const int column = (first_pack + j) * C::width;
        if (packs % lanes != 0 && column >= C::padded_size) break;
        start_copy<Pack<typename C::Element, C::width>>(
            memory + StagedView<C>::offset(first_row + i % 8, column) +
                i / 8 * 8 * StagedView<C>::pitch,
            from + column * size,
            live && (C::head_size == C::padded_size || column < C::head_size));
      }
      from += together / Group * size * source.heads.stride;
    }
  }
};

template <typename C, int Count>
struct Tile<C, Count, false> {
  static constant constexpr int bytes = 0;

  template <int Group>
  static inline DirectView<C, Group> view(DirectView<C, Group> source, const threadgroup uchar*) {
    return source;
  }

  template <int Group>
  static inline void fetch(DirectView<C, Group>, threadgroup uchar*, Worker) {}
};

// The matrix products of a SIMD group that works alone. JointProducts, in the CUDA prelude, has the
// same functions. There a product runs in the background, until wait() is given its sums.
template <typename C>
struct OwnProducts {
  using M = Matrices<typename C::Element, C::exact, C::block_rows>;
  // This many rows of the own tile must take or skip a step together.
  static constant constexpr int rows = C::block_rows * C::blocks;

  // Returns the dot product of each own row with each passing row.
  template <typename Scores, typename Own, typename View>
  static inline Scores dot(Own own, View passing, uint lane) {
    Scores scores = {};
#pragma unroll
    for (int d = 0; d < C::head_size; d += 16) {
      typename M::Left left[C::blocks];
#pragma unroll
      for (int b = 0; b < C::blocks; ++b) left[b] = M::left(own.from(C::block_rows * b, d), lane);
#pragma unroll
      for (int j = 0; j < C::columns / 16; ++j) {
        const typename M::Right right = M::transposed(passing.from(16 * j, d), lane);
#pragma unroll
        for (int b = 0; b < C::blocks; ++b) M::multiply_add(scores.blocks[b][j], left[b], right);
      }
    }
    return scores;
  }

  // Adds the matrix product of the weights and the passing rows to the sums.
  template <typename Vectors, typename Scores, typename View>
  static inline void add_weighted(thread Vectors& sums, Scores weights, View passing, uint lane) {
#pragma unroll
    for (int j = 0; j < C::columns / 16; ++j) {
      typename M::Left left[C::blocks];
#pragma unroll
      for (int b = 0; b < C::blocks; ++b) left[b] = M::weights(weights.blocks[b][j]);
#pragma unroll
      for (int d = 0; d < C::slice / 16; ++d) {
        const typename M::Right right = M::right(passing.from(16 * j, 16 * d), lane);
#pragma unroll
        for (int b = 0; b < C::blocks; ++b) M::multiply_add(sums.blocks[b][d], left[b], right);
      }
    }
  }

  // Lets the products see the copies that this thread has finished, after the next barrier.
  static inline void publish_copies() {}

  // Waits for the product that writes these sums. `Later` counts the products that were started
  // after that one, which may keep running.
  template <int Later = 0, typename Sums>
  static inline void wait(thread Sums&) {}

  // Keeps the compiler from moving any work on these sums past a later wait.
  template <typename Sums>
  static inline void pin(thread Sums&) {}
};

// The shapes of a kernel's tiles. Each SIMD group takes some blocks of rows from the threadgroup's
// own tile. The rows of a passing tile become the columns of the scores.
//
// C describes the queries and the keys. C::Values is the same, but for the size of a head, and
// describes the values, the output and its cotangent.
template <typename C>
struct Tiling {
  using Products = typename Choose<C::joint, JointProducts<C>, OwnProducts<C>>::Type;
  static constant constexpr int share = C::block_rows * C::blocks, rows = share * C::simdgroups;
  using Own = Tile<C, rows, C::stages_own>;
  using Passing = Tile<C, C::columns, (C::stages > 0)>;
  using View = typename Choose<(C::stages > 0), StagedView<C>, DirectView<C, 1>>::Type;
  using Scores = Grid<C::block_rows, C::blocks, C::columns / 16>;
  using Vectors = Grid<C::block_rows, C::blocks, C::slice / 16>;

  // One SIMD group's share of an own tile.
  template <int Group>
  struct Share {
    typename Choose<C::stages_own, StagedView<C>, DirectView<C, Group>>::Type view;

    inline void fetch(DirectView<C, Group> source, threadgroup uchar* memory, Worker worker) {
      Own::fetch(source, memory, worker);
      view = Own::view(source, memory)
                 .from(int(worker.simdgroup * share / Products::rows * Products::rows), 0);
    }

    inline Scores dot(View passing, uint lane) const {
      return Products::template dot<Scores>(view, passing, lane);
    }
  };

  // Writes a lane's elements of one row, starting at `column` of the vector at `offset`. A row that
  // is not live is written as zeros, whatever its sums hold.
  template <typename E>
  static inline void store(device uchar* array, ulong offset, int column, thread Vectors& sums,
                           int row, float factor, bool live) {
    constexpr int width = C::width == 1 ? 1 : 2;
#pragma unroll
    for (int i = 0; i < Vectors::columns; i += width) {
      if (C::head_size < C::padded_size && column + column_offset(i) >= C::head_size) continue;
      Array<float, width> values;
#pragma unroll
      for (int e = 0; e < width; ++e) values.at[e] = live ? sums(row, i + e) * factor : 0.0f;
      store_pack(array, offset + ulong(column) + ulong(column_offset(i)), encode(values, E()));
    }
  }
};

// The threadgroup memory for one step. It holds a passing tile of keys or queries, then one of
// values or cotangents, and then whatever else the kernel stages.
template <typename C>
struct Stage {
  threadgroup uchar* start;

  inline threadgroup uchar* first() const { return start; }
  inline threadgroup uchar* second() const { return start + Tiling<C>::Passing::bytes; }
  inline threadgroup uchar* rest() const {
    return second() + Tiling<typename C::Values>::Passing::bytes;
  }
};

// Returns whether the planner allowed exactly the registers for this many grids of each kind.
template <typename C>
inline constexpr bool holds(int of_keys, int of_values, int scores) {
  return of_keys * sizeof(typename Tiling<C>::Vectors) +
             of_values * sizeof(typename Tiling<typename C::Values>::Vectors) +
             scores * sizeof(typename Tiling<C>::Scores) ==
         4 * C::sums;
}

}  // namespace jmo
