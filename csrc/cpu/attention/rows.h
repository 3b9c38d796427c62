// Describes the rows of a block in attention: where each lies in the arrays, which keys it sees,
// and how its scores are computed.
#pragma once

#include "csrc/cpu/attention/dropout.h"
#include "csrc/cpu/attention/functions.h"

namespace jmo::cpu::JMO_ISA::attention {

struct QueryRow {
  uint64_t vector;  // The row is this vector of the query, and of the output.
  uint64_t index;   // It is this row of the statistics, and of the query sums.
  uint64_t bias;
  uint64_t mask;
  int head;
  int query;
  Range keys;      // The lengths, the window and any span let the row see these keys.
  bool is_masked;  // The mask or the mask function may hide some of them.

  // This range runs from the row's first live key in the current tile to its last, counted from the
  // start of the tile.
  Range live;
  bool has_holes;
};

// Returns how many keys the buffers of a tile hold. A score function works on whole strips.
inline int tile_keys(const Attention& call) {
  return call.score_function.code ? kTileKeys
                                  : smaller(kTileKeys, round_up(call.shape.keys, kLineFloats));
}

// Returns the keys or the values that the query head `head` attends to, from position `key` on.
inline HeadRows head_rows(const Attention& call, const Elements& array, const Entry& entry,
                          int head, int key) {
  const uint64_t stride = uint64_t(call.shape.key_heads) * array.width;
  const uint64_t first = (entry.index * call.shape.keys + key) * stride;
  return {array, first + uint64_t(head / call.group) * array.width, stride, array.width};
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
  QueryRows(const Attention& call, Arena& arena);

  QueryRow& operator[](int row) const { return rows_[row]; }

  // These take an array that is shaped like the query or the output. The first prefetches a later
  // row, for a loop that has reached `row`.
  [[gnu::always_inline]] void prefetch_ahead(const Elements& array, int row) const {
    if (row + kRowsAhead < count_) prefetch_row(array, start(array, row + kRowsAhead), array.width);
  }
  uint64_t start(const Elements& array, int row) const { return rows_[row].vector * array.width; }
  void load_row(const Elements& array, int row, float* to) const {
    read_row(array, start(array, row), array.width, to);
  }

  Range all() const { return {0, count_}; }

  // Takes the rows of a block, one key head after another. The block must outlive their use.
  void describe(const Block& block);

  // Moves to a tile, and finds each row's live keys in it. Returns the smallest range that holds
  // them all.
  Range enter(Range tile);
  Range live(Range rows) const;
  bool is_live(const QueryRow& row, int key) const;

  // Applies the scale, the bias and the score function to a band's products. Each row of `results`
  // gets the new scores, and then any derivatives. They may overwrite the products.
  void apply_function(Range band, Matrix products, Matrix results);

  // Turns a row's products, or what apply_function() made of them, into scores. It does so in the
  // vectors that hold the row's live keys, whose other keys get -inf. Returns the largest score in
  // each lane.
  Floats score(const QueryRow& row, float* products) const;

  Draws draws(const QueryRow& row, float factor) const;

 private:
  // Returns the row's mask for the current tile, with any mask function's result in it.
  const uint8_t* mask_of(const QueryRow& row) const {
    return mask_function_ ? masks_ + (&row - rows_) * kTileKeys : given_mask_of(row);
  }

  const uint8_t* given_mask_of(const QueryRow& row) const {
    return static_cast<const uint8_t*>(call_.mask.data) + row.mask +
           first_key_ * call_.shape.mask.key;
  }

  bool has_functions() const { return score_function_ || mask_function_; }
  void describe_for_functions(int row);
  void run(TileFunction& function, Range band, Range keys, FunctionRows rows);
  void apply_mask_function(Range band);
  void apply_mask(int row);
  const float* biases_of(const QueryRow& row, float* spare) const;

  const Attention& call_;
  QueryRow* const rows_;
  TileFunction score_function_, mask_function_;
  uint32_t* const words_;  // The functions take these from the rows.
  uint8_t* const masks_;
  const Matrix mask_words_;
  const Entry* entry_ = nullptr;
  int count_ = 0;
  int first_key_ = 0;
};

// Holds a tile of keys or values, as the right factor of a product with rows of the head's size.
// The forward and backward passes share this class, so that they round each score in the same way.
class KeyTile {
 public:
  KeyTile(const Attention& call, int depth, Arena& arena);

  void read(const HeadRows& from, Range keys);

  // Sets out[i][j] to the dot product of left[i] and key j, in the vectors that hold `keys`.
  void multiply(Matrix out, Matrix left, int rows, Range keys, Lookahead* ahead = nullptr) const;

 private:
  const Attention& call_;
  const int depth_;
  const Matrix buffer_;
  Matrix keys_;
};

}  // namespace jmo::cpu::JMO_ISA::attention
