// Attention's matrix products on Apple's GPUs. A SIMD group holds blocks of 8 or 16 rows by 16
// columns, and multiplies them as simdgroup matrices of 8 x 8. NVRTC is given cuda_matrix.h in
// place of this file.
#pragma once

namespace jmo {

// One lane's share of a block. The lane has two adjacent elements of each 8 x 8 square, in row
// lane_row and starting at column lane_column. The squares are ordered down the block first, and
// then across it.
template <int Rows>
struct Sums {
  float at[Rows / 2];
};

// The MSL specification does not say which lane holds which element. The host therefore checks
// these two formulas with matrix_probe.metal before it runs attention.
inline int lane_row(uint lane) { return int(lane / 16 * 4 + lane / 2 % 4); }
inline int lane_column(uint lane) { return int(lane / 8 % 2 * 4 + lane % 2 * 2); }

// The numbers of the four lanes that share a row differ in these two bits.
constant constexpr int kRowLaneLowBit = 1, kRowLaneHighBit = 8;

// Multiplies blocks of the dtype E, and sums in f32. Every product here is exact, whatever `Exact`
// says: the M1 and M2 have no bf16 arithmetic, so every factor is widened to f32. A left factor has
// `Rows` rows, and a right factor has 16.
//
// Factors are loaded from a view, which gives the elements of a block as floats through `at(row,
// column)` and, for an even column, `pair(row, column)`. Multiply `left` only by `transposed`, and
// `weights` only by `right`, because each of those two pairs may order its inner axis in its own
// way.
template <typename E, bool Exact, int Rows>
struct Matrices {
  using Left = Sums<Rows>;
  using Right = Sums<16>;

  template <typename View>
  static inline Left left(View view, uint lane) {
    return by_rows<Rows>(view, lane);
  }

  template <typename View>
  static inline Right transposed(View view, uint lane) {
    Right factor;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      factor.at[e] = view.at(lane_column(lane) + e % 2 + e / 4 * 8, lane_row(lane) + e / 2 % 2 * 8);
    }
    return factor;
  }

  static inline Left weights(Sums<Rows> sums) { return sums; }

  template <typename View>
  static inline Right right(View view, uint lane) {
    return by_rows<16>(view, lane);
  }

  template <int Count, typename View>
  static inline Sums<Count> by_rows(View view, uint lane) {
    constexpr int tall = Count / 8;
    Sums<Count> factor;
#pragma unroll
    for (int i = 0; i < 2 * tall; ++i) {
      const auto pair = view.pair(lane_row(lane) + i % tall * 8, lane_column(lane) + i / tall * 8);
      factor.at[2 * i] = pair.at[0];
      factor.at[2 * i + 1] = pair.at[1];
    }
    return factor;
  }

  static inline void multiply_add(thread Sums<Rows>& sums, Left a, Right b) {
    constexpr int tall = Rows / 8;
#pragma unroll
    for (int i = 0; i < 2 * tall; ++i) {
      const int row = i % tall, column = i / tall;
      metal::simdgroup_float8x8 half_way, whole;
      metal::simdgroup_multiply_accumulate(half_way, square(a, row, 0), square(b, 0, column),
                                           square(sums, row, column));
      metal::simdgroup_multiply_accumulate(whole, square(a, row, 1), square(b, 1, column),
                                           half_way);
      sums.at[2 * i] = whole.thread_elements()[0];
      sums.at[2 * i + 1] = whole.thread_elements()[1];
    }
  }

  template <int Count>
  static inline metal::simdgroup_float8x8 square(Sums<Count> block, int row, int column) {
    const int first = 2 * (row + Count / 8 * column);
    metal::simdgroup_float8x8 part;
    part.thread_elements()[0] = block.at[first];
    part.thread_elements()[1] = block.at[first + 1];
    return part;
  }
};

// Apple's GPUs have no products in which several SIMD groups join, so no plan for them names this.
template <typename C>
struct JointProducts;

// Starts to copy a pack to threadgroup memory. If the pack is not wanted, this writes zeros and
// does not read `from`. Other threads may read the copy after finish_copies() and a barrier.
template <typename Pack>
inline void start_copy(threadgroup uchar* to, const device uchar* from, bool wanted) {
  // Each branch has its own store, because LLVM would put a local pack on the stack if it were only
  // ever copied whole.
  if (wanted) {
    *reinterpret_cast<threadgroup Pack*>(to) = *reinterpret_cast<const device Pack*>(from);
  } else {
    *reinterpret_cast<threadgroup Pack*>(to) = Pack{};
  }
}

inline void finish_copies() {}

}  // namespace jmo
