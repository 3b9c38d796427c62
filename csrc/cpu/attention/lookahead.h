// Describes where the rows of an attention head lie in an array, and prefetches them.
#pragma once

#include "csrc/cpu/attention/tasks.h"
#include "csrc/cpu/kernels.h"

namespace jmo::cpu::JMO_ISA::attention {

// One head's vectors at some adjacent positions of an array. Row j consists of `columns` elements,
// from `first + j * stride` on.
struct HeadRows {
  const Elements& array;
  uint64_t first;
  uint64_t stride;
  int columns;
};

inline size_t element_bytes(const Elements& array) { return array.dtype == DType::kF32 ? 4 : 2; }

// A head's rows lie too far apart for the hardware prefetcher, so a loop over them prefetches the
// row that is this far ahead.
inline constexpr int kRowsAhead = 8;

[[gnu::always_inline]] inline void prefetch_row(const Elements& array, uint64_t at, int count) {
  const size_t size = element_bytes(array);
  for (size_t byte = 0; byte < count * size; byte += kCacheLine) {
    prefetch(array.data, at * size + byte);
  }
}

// During decoding, this class prefetches the next tile of keys and values while the current one is
// multiplied. It asks for a few cache lines at a time, because a burst would stall the arithmetic.
class Lookahead {
 public:
  // Sets the rows to prefetch during the next `work` multiply-adds.
  void aim(const HeadRows& keys, const HeadRows& values, int rows, int work) {
    const size_t size = element_bytes(keys.array);
    keys_ = keys.array.data, values_ = values.array.data;
    row_ = keys.first * size, stride_ = keys.stride * size;
    value_row_ = values.first * size, value_stride_ = values.stride * size;
    row_bytes_ = (keys.columns > values.columns ? keys.columns : values.columns) * size;
    end_ = row_ + rows * stride_, done_ = 0, credit_ = 0;
    step_work_ = work / (rows * pieces(row_bytes_, kStep) + 1);
  }

  // Prefetches in proportion to `work`, the number of multiply-adds that are about to be done.
  [[gnu::always_inline]] void advance(int work) {
    size_t row = row_, value_row = value_row_, done = done_;
    if (row == end_) return;
    int credit = credit_ + work;
    for (; credit > 0 && row != end_; credit -= step_work_) {
#pragma GCC unroll 4
      for (size_t line = 0; line < kStep; line += kCacheLine) {
        prefetch(keys_, row + done + line);
        prefetch(values_, value_row + done + line);
      }
      done += kStep;
      if (done >= row_bytes_) done = 0, row += stride_, value_row += value_stride_;
    }
    row_ = row, value_row_ = value_row, done_ = done, credit_ = credit;
  }

 private:
  static constexpr size_t kStep = 2 * kCacheLine;

  const void *keys_ = nullptr, *values_ = nullptr;
  size_t row_ = 0, end_ = 0, stride_ = 0, row_bytes_ = 0, done_ = 0;
  size_t value_row_ = 0, value_stride_ = 0;
  int step_work_ = 0, credit_ = 0;
};

}  // namespace jmo::cpu::JMO_ISA::attention
