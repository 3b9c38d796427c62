#include "csrc/cpu/rearrange.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "csrc/cpu/kernels.h"
#include "csrc/cpu/simd/shuffle.h"

namespace jmo::cpu {
namespace {

template <size_t kBytes>
struct Word {
  unsigned char bytes[kBytes];
};

template <class Visit>
void with_word(size_t bytes, Visit visit) {
  if (bytes == 1) return visit(Word<1>());
  if (bytes == 2) return visit(Word<2>());
  if (bytes == 4) return visit(Word<4>());
  return visit(Word<8>());
}

template <class W>
void copy_word(const W* source, W* target) {
  std::memcpy(target, source, sizeof(W));
}

using Quad = uint32_t __attribute__((vector_size(16)));

Quad load(const Word<4>* source) {
  Quad quad;
  std::memcpy(&quad, source, sizeof quad);
  return quad;
}

void store(Word<4>* target, Quad quad) { std::memcpy(target, &quad, sizeof quad); }

Quad zip_low(Quad a, Quad b) { return shuffle<0, 4, 1, 5>(a, b); }
Quad zip_high(Quad a, Quad b) { return shuffle<2, 6, 3, 7>(a, b); }

void transpose_block(const Word<4>* source, size_t width, Word<4>* target, size_t height) {
  const Quad a = load(source), b = load(source + width);
  const Quad c = load(source + 2 * width), d = load(source + 3 * width);
  store(target, zip_low(zip_low(a, c), zip_low(b, d)));
  store(target + height, zip_high(zip_low(a, c), zip_low(b, d)));
  store(target + 2 * height, zip_low(zip_high(a, c), zip_high(b, d)));
  store(target + 3 * height, zip_high(zip_high(a, c), zip_high(b, d)));
}

// The last block in each direction overlaps its neighbour. The longer side makes the outer loop,
// so that the array of short rows, which is the one not in cache, is visited in order.
void transpose_blocks(const Word<4>* source, Word<4>* target, size_t height, size_t width) {
  const auto block = [=](size_t row, size_t column) {
    const size_t i = std::min(row, height - 4), j = std::min(column, width - 4);
    transpose_block(source + i * width + j, width, target + j * height + i, height);
  };
  if (height > width) {
    for (size_t row = 0; row < height; row += 4) {
      for (size_t column = 0; column < width; column += 4) {
        prefetch(source, ((height + row) * width + 4 * column) * sizeof *source);
        block(row, column);
      }
    }
  } else {
    for (size_t column = 0; column < width; column += 4) {
      for (size_t row = 0; row < height; row += 4) {
        prefetch(target, ((width + column) * height + 4 * row) * sizeof *target);
        block(row, column);
      }
    }
  }
}

// A side is a size_t or a Fixed one, for which the compiler can use vectors.
template <class W, class Height, class Width>
void transpose_words(const W* __restrict source, W* __restrict target, Height height, Width width) {
  if constexpr (std::is_same_v<Height, size_t>) {
    for (size_t i = 0; i < height; ++i) {
      for (size_t j = 0; j < width; ++j) copy_word(source + i * width + j, target + j * height + i);
    }
  } else {
    for (size_t j = 0; j < width; ++j) {
      for (size_t i = 0; i < height; ++i)
        copy_word(source + i * width + j, target + j * height + i);
    }
  }
}

template <size_t kSize>
using Fixed = std::integral_constant<size_t, kSize>;

template <class W>
void transpose_as(const void* from, void* to, size_t height, size_t width) {
  const W* source = static_cast<const W*>(from);
  W* target = static_cast<W*>(to);
  if (width == 2) return transpose_words(source, target, height, Fixed<2>());
  if (width == 3) return transpose_words(source, target, height, Fixed<3>());
  if (height == 2) return transpose_words(source, target, Fixed<2>(), width);
  if (height == 3) return transpose_words(source, target, Fixed<3>(), width);
  if constexpr (sizeof(W) == 4) {
    if (height >= 4 && width >= 4) return transpose_blocks(source, target, height, width);
  }
  transpose_words(source, target, height, width);
}

// Calls visit(offset, index in the dense matrix) for each element.
template <class Visit>
void for_each_element(const Scattered where, Visit visit) {
  for (size_t i = 0; i < where.height; ++i) {
    const uint64_t row = where.rows[i];
#pragma GCC unroll 4
    for (size_t j = 0; j < where.width; ++j) visit(row + where.columns[j], i * where.width + j);
  }
}

}  // namespace

void transpose(const void* source, void* target, size_t height, size_t width,
               size_t element_bytes) {
  if (element_bytes == 4) return transpose_as<Word<4>>(source, target, height, width);
  transpose_as<Word<8>>(source, target, height, width);
}

void gather(const void* source, const Scattered& where, void* dense, size_t element_bytes) {
  with_word(element_bytes, [&](auto word) {
    using W = decltype(word);
    for_each_element(where, [=](uint64_t offset, size_t index) {
      copy_word(static_cast<const W*>(source) + offset, static_cast<W*>(dense) + index);
    });
  });
}

void scatter(const void* dense, void* target, const Scattered& where, size_t element_bytes) {
  with_word(element_bytes, [&](auto word) {
    using W = decltype(word);
    for_each_element(where, [=](uint64_t offset, size_t index) {
      copy_word(static_cast<const W*>(dense) + index, static_cast<W*>(target) + offset);
    });
  });
}

}  // namespace jmo::cpu
