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
    row_ = keys.first * size, stride_ = keys.stride * size;
    keys_ = keys.array.data;
    values_ = reinterpret_cast<uintptr_t>(values.array.data) + values.first * size - row_;
    drift_ = values.stride * size - stride_;
    row_bytes_ = (keys.columns > values.columns ? keys.columns : values.columns) * size;
    end_ = row_ + rows * stride_, done_ = 0, credit_ = 0;
    step_work_ = work / (rows * pieces(row_bytes_, kStep) + 1);
  }

  // Prefetches in proportion to `work`, the number of multiply-adds that are about to be done.
  [[gnu::always_inline]] void advance(int work) {
    size_t row = row_, done = done_;
    if (row == end_) return;
    int credit = credit_ + work;
    for (; credit > 0 && row != end_; credit -= step_work_) {
#pragma GCC unroll 4
      for (size_t line = 0; line < kStep; line += kCacheLine) {
        prefetch(keys_, row + done + line);
        prefetch(nullptr, values_ + row + done + line);
      }
      done += kStep;
      if (done >= row_bytes_) done = 0, row += stride_, values_ += drift_;
    }
    row_ = row, done_ = done, credit_ = credit;
  }

 private:
  static constexpr size_t kStep = 2 * kCacheLine;

  const void* keys_ = nullptr;
  size_t row_ = 0, end_ = 0, stride_ = 0, row_bytes_ = 0, done_ = 0;
  // A value's address is this plus its key's offset. It changes by `drift_` in each row, and wraps.
  uintptr_t values_ = 0, drift_ = 0;
  int step_work_ = 0, credit_ = 0;
};

}  // namespace jmo::cpu::JMO_ISA::attention
