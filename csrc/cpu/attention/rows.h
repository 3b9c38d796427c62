// Describes the rows of a block in attention: where each lies in the arrays, which keys it sees,
// and how its scores are computed.
#pragma once

#include "csrc/cpu/attention/matrix.h"

namespace jmo::cpu::JMO_ISA::attention {

struct QueryRow {
  uint64_t elements;  // The row starts here in the query, and in any array of the same shape.
  uint64_t pair;      // Its pair of values starts here in the statistics and in the query sums.
  uint64_t bias;
  uint64_t mask;
  Range keys;  // The lengths and the window let the row see these keys.

  // This range runs from the row's first live key in the current tile to its last, counted from the
  // start of the tile.
  Range live;
  bool has_holes;
};

// Returns how many keys the buffers of a tile hold.
inline int tile_keys(const Attention& call) {
  return smaller(kTileKeys, round_up(call.shape.keys, kLineFloats));
}

// Returns the keys or the values that the query head `head` attends to, from position `key` on.
inline HeadRows head_rows(const Attention& call, const Elements& array, const Entry& entry,
                          int head, int key) {
  const AttentionShape& shape = call.shape;
  const uint64_t stride = uint64_t(shape.key_heads) * shape.head_size;
  const uint64_t first = (entry.index * shape.keys + key) * stride;
  return {array, first + uint64_t(head / call.group) * shape.head_size, stride, shape.head_size};
}

// Returns those of the keys that lie in a tile, counted from the start of the tile.
inline Range within(Range tile, Range keys) {
  keys = overlap(tile, keys);
  return {keys.begin - tile.begin, keys.end - tile.begin};
}

// Returns the smallest range that holds both ranges.
inline Range hull(Range a, Range b) {
  if (is_empty(a) || is_empty(b)) return is_empty(a) ? b : a;
  return {smaller(a.begin, b.begin), larger(a.end, b.end)};
}

// Zeros the vectors of a row that hold the range `all`, except those that hold part of `kept`.
inline void clear_around(float* row, Range kept, Range all) {
  all = whole_vectors(all);
  kept = is_empty(kept) ? Range{all.end, all.end} : whole_vectors(kept);
  // Otherwise the compiler would call memset, which takes longer.
  const Floats zeros = Isa::opaque(Floats{});
  for (int j = all.begin; j < kept.begin; j += kWidth) std::memcpy(row + j, &zeros, sizeof zeros);
  for (int j = kept.end; j < all.end; j += kWidth) std::memcpy(row + j, &zeros, sizeof zeros);
}

class QueryRows {
 public:
  QueryRows(const Attention& call, Arena& arena)
      : call_(call), rows_(arena.take<QueryRow>(call.most_rows)) {}

  QueryRow& operator[](int row) const { return rows_[row]; }
  // Prefetches a later row of an array shaped like the query, for a loop that has reached `row`.
  [[gnu::always_inline]] void prefetch_ahead(const Elements& array, int row) const {
    if (row + kRowsAhead < count_)
      prefetch_row(array, rows_[row + kRowsAhead].elements, call_.shape.head_size);
  }

  Range all() const { return {0, count_}; }

  // Takes the rows of a block, one key head after another.
  void describe(const Block& block);

  // Moves to a tile, and finds each row's live keys in it. Returns the smallest range that holds
  // them all.
  Range enter(Range tile);
  Range live(Range rows) const;
  bool is_live(const QueryRow& row, int key) const;

  // Turns a row's products into scores, in the vectors that hold its live keys. The other keys in
  // those vectors get -inf. Returns the largest score in each lane.
  Floats score(const QueryRow& row, float* products) const;

 private:
  const uint8_t* mask_of(const QueryRow& row) const {
    return static_cast<const uint8_t*>(call_.mask.data) + row.mask +
           first_key_ * call_.shape.mask.key;
  }

  const Attention& call_;
  QueryRow* const rows_;
  int count_ = 0;
  int first_key_ = 0;
  float scale_ = 0;
};

// Holds a tile of keys or values, as the right factor of a product with rows of the head's size.
// The forward and backward passes share this class, so that they round each score in the same way.
class KeyTile {
 public:
  KeyTile(const Attention& call, Arena& arena);

  void read(const HeadRows& from, Range keys);

  // Sets out[i][j] to the dot product of left[i] and key j, in the vectors that hold `keys`.
  void multiply(Matrix out, Matrix left, int rows, Range keys, Lookahead* ahead = nullptr) const;

 private:
  const Attention& call_;

  const Matrix buffer_;
  Matrix keys_;
};

}  // namespace jmo::cpu::JMO_ISA::attention
