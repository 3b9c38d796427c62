// The matrix products of attention on the CPU, and the reads and writes that convert its dtypes.
#include "csrc/cpu/attention/matrix.h"

#include "csrc/cpu/simd/elements.h"
#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA::attention {
namespace {

// A product's tile is sized to fill the vector registers. They hold its sums, one row of the right
// factor and one scalar, and also a temporary if the processor has no fused multiply-add.
constexpr int kTall = 4;
constexpr int kWide = (Isa::kRegisters - (Isa::kFuses ? 1 : 2)) / (kTall + 1);

struct Target {
  Matrix out;
  bool adds;
  const float* factors;
};

// Multiplies a panel: the kVectors vectors from `column` on, for a whole number of tiles of rows.
// Each sum starts from zero and is added to the target afterwards, so a long sum is added up in two
// levels.
template <int kRows, int kVectors>
[[gnu::noinline]] void multiply_panel(const Target& target, const Product& product, Range rows,
                                      int column) {
  const auto [left, row_stride, column_stride] = product.left;
  const Matrix right = product.right.from(0, column), out = target.out.from(0, column);
  for (int row = rows.begin; row < rows.end; row += kRows) {
    if (product.ahead) product.ahead->advance(kRows * kVectors * kWidth * product.depth);
    Floats sums[kRows][kVectors] = {};
    const float *scalars = left + row * row_stride, *vectors = right.data;
#pragma GCC unroll 2
    for (int steps = product.depth; steps > 0; --steps) {
      Floats loaded[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) loaded[v] = load<float>(vectors + v * kWidth);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const Floats scalar = splat(scalars[i * row_stride]);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[i][v] = multiply_add(loaded[v], scalar, sums[i][v]);
      }
      scalars += column_stride;
      vectors += right.pitch;
    }
    if (target.adds) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const Floats factor = splat(target.factors ? target.factors[row + i] : 1.0f);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          sums[i][v] = multiply_add(load<float>(out[row + i] + v * kWidth), factor, sums[i][v]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) store(out[row + i] + v * kWidth, sums[i][v]);
    }
  }
}

// Calls visit with `count` as a compile-time constant, if it is from 1 to kMost.
template <int kMost, class Visit>
void with_constant(int count, Visit visit) {
  if (count == kMost) return visit(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, visit);
}

void multiply(const Target& target, const Product& product) {
  const int vectors = pieces(product.columns, kWidth), whole = product.rows / kTall * kTall;
  for (int done = 0, wide; done < vectors; done += wide) {
    // The last two panels share the remaining columns evenly, because a narrow panel has too few
    // sums to hide the latency.
    const int left = vectors - done;
    wide = left <= kWide ? left : smaller(kWide, pieces(left, 2));
    with_constant<kWide>(wide, [&](auto width) {
      constexpr int kVectors = width;
      if (whole > 0) multiply_panel<kTall, kVectors>(target, product, {0, whole}, done * kWidth);
      with_constant<kTall - 1>(product.rows - whole, [&](auto rest) {
        multiply_panel<rest, kVectors>(target, product, {whole, product.rows}, done * kWidth);
      });
    });
  }
}

template <class Visit>
void with_elements(const Elements& array, Visit visit) {
  if (array.dtype == DType::kF32) return visit(static_cast<float*>(array.data));
  if (array.dtype == DType::kBF16) return visit(static_cast<BF16*>(array.data));
  visit(static_cast<F16*>(array.data));
}

// Loads fewer elements than a vector holds, and fills the other lanes with zeros.
template <class S>
Floats load_few(const S* data, uint64_t at, int count, uint64_t readable) {
  return zero_where(iota<float>() >= count, load_up_to<float>(data + at, readable - at));
}

template <class S>
void widen(const S* data, uint64_t at, int count, uint64_t readable, float* row) {
  int i = 0;
  for (; i + kWidth <= count; i += kWidth) store(row + i, load<float>(data + at + i));
  if (i < count) store(row + i, load_few(data, at + i, count - i, readable));
}

// Does one step of a transposition, for two vectors that are kDistance apart. The first two steps
// move no lane out of its 16 bytes, within which shuffles are cheap.
template <size_t kDistance, size_t kHalf>
Floats exchange(Floats a, Floats b) {
  constexpr size_t kBlock = kDistance < 4 ? 4 : 2 * kDistance, kRun = kDistance < 4 ? 1 : kDistance;
  return alternate<kBlock, kRun, kHalf>(a, b, std::make_index_sequence<kWidth>());
}

template <int kDistance = 1>
[[gnu::always_inline]] inline void transpose(Floats* square) {
#pragma GCC unroll 16
  for (int i = 0; i < kWidth; ++i) {
    if (i & kDistance) continue;
    const Floats a = square[i], b = square[i + kDistance];
    square[i] = exchange<kDistance, 0>(a, b);
    square[i + kDistance] = exchange<kDistance, 1>(a, b);
  }
  if constexpr (2 * kDistance < kWidth) transpose<2 * kDistance>(square);
}

// Returns a vector whose lane i is the sum of the lanes of vectors[i].
template <int kCount = kWidth>
[[gnu::always_inline]] inline Floats sum_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    constexpr int kHalf = kCount / 2;
    const Floats a = sum_each<kHalf>(vectors), b = sum_each<kHalf>(vectors + kHalf);
    return exchange<kHalf, 0>(a, b) + exchange<kHalf, 1>(a, b);
  }
}

int nearest(int index, Range range) { return smaller(larger(index, range.begin), range.end - 1); }

}  // namespace

void assign(Matrix out, const Product& product) { multiply({out, false, nullptr}, product); }

void add(Matrix out, const Product& product, const float* factors) {
  multiply({out, true, factors}, product);
}

void read_row(const Elements& from, uint64_t at, int count, float* row) {
  with_elements(from, [&](const auto* data) { widen(data, at, count, from.count, row); });
}

void read_rows(const HeadRows& from, Range rows, Matrix to) {
  with_elements(from.array, [&](const auto* data) {
    for (int j = rows.begin; j < rows.end; ++j) {
      prefetch_row(from.array, from.first + (j + kRowsAhead) * from.stride, from.columns);
      widen(data, from.first + j * from.stride, from.columns, from.array.count, to[j]);
    }
  });
}

void read_transposed(const HeadRows& from, Range rows, Matrix to) {
  with_elements(from.array, [&](const auto* data) {
    const int columns = from.columns;
    for (int j = whole_vectors(rows).begin; j < rows.end; j += kWidth) {
      uint64_t starts[kWidth];
      for (int i = 0; i < kWidth; ++i) starts[i] = from.first + nearest(j + i, rows) * from.stride;
      const auto copy_square = [&](int column, auto load_at) {
        Floats square[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) {
          square[i] = load_at(starts[i] + column);
          prefetch(data, (starts[i] + column + 2 * kRowsAhead * from.stride) * sizeof *data);
        }
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) store(to[column + i] + j, square[i]);
      };
      int column = 0;
      for (; column + kWidth <= columns; column += kWidth) {
        copy_square(column, [&](uint64_t at) { return load<float>(data + at); });
      }
      if (column == columns) continue;
      copy_square(column, [&](uint64_t at) {
        return load_few(data, at, columns - column, from.array.count);
      });
    }
  });
}

Matrix view_rows(const HeadRows& from, Range rows, Matrix spare) {
  if (from.array.dtype == DType::kF32 && from.columns % kWidth == 0) {
    return {static_cast<float*>(from.array.data) + from.first, from.stride};
  }
  read_rows(from, rows, spare);
  return spare;
}

void dot_rows(Matrix out, Matrix left, int rows, Matrix right, Range columns, int depth,
              Lookahead* ahead) {
  // This many sums are enough to hide the latency.
  constexpr int kAtOnce = kWidth < 8 ? 8 : kWidth;
  for (int j = columns.begin & -kAtOnce; j < columns.end; j += kAtOnce) {
    const float* others[kAtOnce];
#pragma GCC unroll 16
    for (int n = 0; n < kAtOnce; ++n) others[n] = right[nearest(j + n, columns)];
    for (int i = 0; i < rows; ++i) {
      if (ahead) ahead->advance(kAtOnce * depth);
      Floats sums[kAtOnce] = {};
      for (ptrdiff_t at = 0; at < depth; at += kWidth) {
        const Floats own = load<float>(left[i] + at);
#pragma GCC unroll 16
        for (int n = 0; n < kAtOnce; ++n) {
          sums[n] = multiply_add(own, load<float>(others[n] + at), sums[n]);
        }
      }
#pragma GCC unroll 2
      for (int n = 0; n < kAtOnce; n += kWidth) store(out[i] + j + n, sum_each(sums + n));
    }
  }
}

float dot(const float* a, const float* b, int count) {
  Floats sum{};
  for (int i = 0; i < count; i += kWidth) sum += load<float>(a + i) * load<float>(b + i);
  return across_lanes(sum, kPlus)[0];
}

void write_row(const float* row, int count, float factor, const Elements& to, uint64_t at) {
  with_elements(to, [&](auto* data) {
    for (int i = 0; i < count; i += kWidth) {
      store_up_to(data + at + i, load<float>(row + i) * factor, count - i);
    }
  });
}

void write_zeros(int count, const Elements& to, uint64_t at) {
  with_elements(to, [&](auto* data) { std::memset(data + at, 0, count * sizeof *data); });
}

}  // namespace jmo::cpu::JMO_ISA::attention
