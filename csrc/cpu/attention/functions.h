// Runs a score or mask function over some rows and one tile of keys.
#pragma once

#include "csrc/cpu/attention/matrix.h"

namespace jmo::cpu::JMO_ISA::attention {

inline int query_words(const Attention& call) { return call.query_fields.all + kPositionWords; }

// Gives the word that holds a position as an int, or as a float if `number` is 1.
inline uint32_t position_word(int position, int number) {
  const float value = float(position);
  return number ? read<uint32_t>(&value) : uint32_t(position);
}

// Some consecutive rows, as the interpreter takes them. They all read the same tables.
struct FunctionRows {
  const uint32_t* words;
  int count;
  int head;
  Matrix scores;  // A function sees these times the scale.
  float scale;
  Matrix results;  // These may lie where the scores do.
};

class TileFunction {
 public:
  TileFunction(const Attention& call, const Function& function, Arena& arena);

  explicit operator bool() const { return function_.code; }

  // Evaluates the function in the strips that hold `keys`, which are counted from `first_key`. All
  // calls must be for the same batch entry.
  void run(const Entry& entry, int first_key, Range keys, const FunctionRows& rows);

 private:
  static constexpr int kMostStrips = 4;

  void fill(const Entry& entry, int first_key, char* frame, bool has_constants) const;

  const Attention& call_;
  const Function& function_;
  char* const frames_;                               // Each strip of the tile has a frame.
  int framed_keys_[kMostStrips] = {-1, -1, -1, -1};  // A frame holds the keys from this one on.
};

}  // namespace jmo::cpu::JMO_ISA::attention
