// Transposes matrices of 4-byte elements with vector shuffles.
#include "csrc/cpu/simd/transpose.h"

#include "csrc/cpu/kernels.h"
#include "csrc/cpu/simd/elements.h"

namespace jmo::cpu::JMO_ISA {
namespace {

using Floats = Vec<float>;
constexpr size_t kWidth = kLanes<float>;

// Transposes each 4 x 4 square that lies across the four vectors. No lane leaves its 16 bytes.
void transpose_squares(Floats (&v)[4]) {
  constexpr auto kAll = std::make_index_sequence<kWidth>();
#pragma GCC unroll 2
  for (int round = 0; round < 2; ++round) {
    const Floats a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = alternate<4, 1, 0>(a, b, kAll);
    v[1] = alternate<4, 1, 0>(c, d, kAll);
    v[2] = alternate<4, 1, 1>(a, b, kAll);
    v[3] = alternate<4, 1, 1>(c, d, kAll);
  }
}

// Calls visit(row, column) for each block of kWidth short rows by four columns, in the order of the
// rows. The last block in each direction overlaps its neighbour.
template <class Visit>
void for_each_block(const float* rows, size_t count, size_t length, Visit visit) {
  for (size_t first = 0; first < count; first += kWidth) {
    const size_t row = smaller(first, count - kWidth);
    for (size_t column = 0; column < length; column += 4) {
      for (size_t line = 0; line < 4 * kVectorBytes; line += kCacheLine) {
        prefetch(rows, ((count + row) * length + kWidth * column) * sizeof *rows + line);
      }
      visit(row, smaller(column, length - 4));
    }
  }
}

// Picks each lane of the result from two or three vectors, by its number among all their lanes.
template <size_t kCount, size_t... kSource, size_t... kLane>
Floats pick(const Floats (&v)[kCount], std::index_sequence<kSource...>,
            std::index_sequence<kLane...>) {
  const Floats two = shuffle<kSource % (2 * kWidth)...>(v[0], v[1]);
  if constexpr (kCount == 2) return two;
  return shuffle<(kSource < 2 * kWidth ? kLane : kSource - kWidth)...>(two, v[kCount - 1]);
}

// Returns vector number kIndex of the transpose of a kHeight x kLength matrix.
template <size_t kHeight, size_t kLength, size_t kIndex, size_t kCount, size_t... kLane>
Floats transposed(const Floats (&v)[kCount], std::index_sequence<kLane...> lanes) {
  constexpr auto source = [](size_t at) { return at % kHeight * kLength + at / kHeight; };
  return pick(v, std::index_sequence<source(kIndex * kWidth + kLane)...>(), lanes);
}

// Transposes `count` short rows into columns, or back. A row has one element for each kIndex.
template <bool kToColumns, size_t... kIndex>
void transpose_thin(const float* source, float* target, size_t count,
                    std::index_sequence<kIndex...>) {
  constexpr size_t kLength = sizeof...(kIndex);
  constexpr auto kAll = std::make_index_sequence<kWidth>();
  for (size_t first = 0; first < count; first += kWidth) {
    const size_t row = smaller(first, count - kWidth);
    prefetch(kToColumns ? source : target, (count + row) * kLength * sizeof *source);
    if constexpr (kToColumns) {
      const Floats v[] = {load<float>(source + row * kLength + kIndex * kWidth)...};
      (store(target + kIndex * count + row, transposed<kWidth, kLength, kIndex>(v, kAll)), ...);
    } else {
      const Floats v[] = {load<float>(source + kIndex * count + row)...};
      float* rows = target + row * kLength;
      (store(rows + kIndex * kWidth, transposed<kLength, kWidth, kIndex>(v, kAll)), ...);
    }
  }
}

}  // namespace

[[gnu::flatten]] bool transpose_words(const void* from, void* to, size_t height, size_t width) {
  const auto* source = static_cast<const float*>(from);
  auto* target = static_cast<float*>(to);
  if (smaller(height, width) < 2 || larger(height, width) < kWidth) return false;
  constexpr auto kTwo = std::make_index_sequence<2>();
  constexpr auto kThree = std::make_index_sequence<3>();
  Floats v[4];
  if (width == 2) {
    transpose_thin<true>(source, target, height, kTwo);
  } else if (width == 3) {
    transpose_thin<true>(source, target, height, kThree);
  } else if (height == 2) {
    transpose_thin<false>(source, target, width, kTwo);
  } else if (height == 3) {
    transpose_thin<false>(source, target, width, kThree);
  } else if (height > width) {
    for_each_block(source, height, width, [&](size_t row, size_t column) {
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        v[i] = Isa::load_quads(source + (row + i) * width + column, 4 * width);
      }
      transpose_squares(v);
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) store(target + (column + i) * height + row, v[i]);
    });
  } else {
    for_each_block(target, width, height, [&](size_t row, size_t column) {
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) v[i] = load<float>(source + (column + i) * width + row);
      transpose_squares(v);
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        Isa::store_quads(target + (row + i) * height + column, 4 * height, v[i]);
      }
    });
  }
  return true;
}

}  // namespace jmo::cpu::JMO_ISA
