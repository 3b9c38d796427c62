// Small f32 matrices in scratch memory, for attention. This file declares their products, and the
// functions that read them from the call's arrays and write them back.
#pragma once

#include "csrc/cpu/attention/lookahead.h"
#include "csrc/cpu/simd/vector.h"

namespace jmo::cpu::JMO_ISA::attention {

using Floats = Vec<float>;
inline constexpr int kWidth = kLanes<float>;
inline constexpr int kLineFloats = kCacheLine / sizeof(float);

// Returns a row pitch of an odd number of cache lines, so that a column is spread over every set of
// the cache.
inline size_t pitch_for(int columns) { return (pieces(columns, kLineFloats) | 1) * kLineFloats; }

// Widens a range of columns to whole vectors.
inline Range whole_vectors(Range columns) {
  return {columns.begin & -kWidth, (columns.end + kWidth - 1) & -kWidth};
}

struct Matrix {
  float* data;
  size_t pitch;

  float* operator[](size_t row) const { return data + row * pitch; }
  Matrix from(size_t row, size_t column = 0) const { return {(*this)[row] + column, pitch}; }
  void clear(size_t rows) const { std::memset(data, 0, rows * pitch * sizeof(float)); }
};

// Hands out scratch memory. An arena that starts at null only measures how much is needed.
class Arena {
 public:
  explicit Arena(void* memory) : next_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(size_t count) {
    T* taken = reinterpret_cast<T*>(next_);
    next_ += round_up(count * sizeof(T), kCacheLine);
    return taken;
  }

  Matrix matrix(int rows, int columns) {
    return {take<float>(rows * pitch_for(columns)), pitch_for(columns)};
  }

  template <class Layout>
  static size_t measure(const Attention& call) {
    Arena arena(nullptr);
    Layout{call, arena};
    return arena.next_;
  }

 private:
  uintptr_t next_;
};

// The left factor of a product. It is read one element at a time, so it may be transposed.
struct Scalars {
  const float* data;
  size_t row_stride;
  size_t column_stride;
};

inline Scalars untransposed(Matrix m) { return {m.data, m.pitch, 1}; }
inline Scalars transposed(Matrix m) { return {m.data, 1, m.pitch}; }

// The product of a (rows, depth) matrix and a (depth, columns) matrix. The columns are rounded up
// to whole vectors.
struct Product {
  Scalars left;
  Matrix right;
  int rows;
  int depth;
  int columns;
  Lookahead* ahead = nullptr;
};

void assign(Matrix out, const Product& product);

// Adds the product to `out`. If `factors` is given, each row of `out` is first multiplied by its
// factor.
void add(Matrix out, const Product& product, const float* factors = nullptr);

// These three functions pad the last vector of a row with zeros, and read no row outside `rows`.
void read_row(const Elements& from, uint64_t at, int count, float* row);
void read_rows(const HeadRows& from, Range rows, Matrix to);
void read_transposed(const HeadRows& from, Range rows, Matrix to);

// Returns the rows in place if they are whole vectors of f32, and otherwise copies them to `spare`.
Matrix view_rows(const HeadRows& from, Range rows, Matrix spare);

// Sets out[i][j] to the dot product of left[i] and right[j], for each j in `columns`. Other columns
// in the same cache lines may be overwritten with garbage.
void dot_rows(Matrix out, Matrix left, int rows, Matrix right, Range columns, int depth,
              Lookahead* ahead);

float dot(const float* a, const float* b, int count);

void write_row(const float* row, int count, float factor, const Elements& to, uint64_t at);
void write_zeros(int count, const Elements& to, uint64_t at);

}  // namespace jmo::cpu::JMO_ISA::attention
