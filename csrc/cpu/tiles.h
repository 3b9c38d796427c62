// Reads the arrays of a softmax or a reduction as tiles, and writes tiles back.
#pragma once

#include "csrc/cpu/offsets.h"
#include "csrc/cpu/plan.h"
#include "csrc/cpu/rearrange.h"

namespace jmo::cpu {

// Presents a group of lines to the kernels, one tile at a time. A tile points into the call's own
// buffers where it can, and otherwise into a copy that fits in the first-level cache.
class Tiles {
 public:
  Tiles(const Problem& problem, const Arrays& arrays, const Plan& plan);

  // Moves on to another group of lines.
  void select(Group group);

  // Returns the next tile, which starts at `position` and stops at or before `end`. The tile is
  // valid until the next call.
  const Tile& read(uint64_t position, uint64_t end);

  // Copies what a kernel wrote to the current tile into the output, unless it is there already.
  void flush();

 private:
  struct alignas(64) Stage {
    unsigned char bytes[kStageBytes];
  };

  // Holds the offset at which each line, or each step, of a rearranged tile starts.
  struct Table {
    uint64_t input[kMaxGathered];
    uint64_t mask[kMaxGathered];

    void fill(const std::vector<Dim>& dims, uint64_t first, size_t count);
  };

  void read_strided();
  void read_strided_mask(uint64_t offset);
  void read_rearranged();
  void read_rearranged_mask();
  void use_copied_mask();
  void transpose_tile(const void* from, void* to, bool back) const;
  const void* widen_strided(const Argument& array, Stage& stage) const;
  const void* rearrange(const Argument& array, Stage& stage);

  // Calls visit(i, count) for each line i of the tile, where `count` is its number of live steps.
  template <class Visit>
  void for_each_length(Visit visit) const;

  Scattered scattered(const uint64_t* lines, const uint64_t* steps) const;
  unsigned char* element(const Argument& array, uint64_t offset) const;
  size_t height() const { return plan_.rows ? tile_.lines : tile_.steps; }
  size_t width() const { return plan_.rows ? tile_.steps : tile_.lines; }

  const Problem& problem_;
  const Arrays& arrays_;
  const Plan& plan_;
  const size_t element_bytes_;
  const uint64_t elements_;
  const size_t mask_bytes_;  // An entry of the mask, which is a flag or a weight, has this size.
  const bool writes_;
  const Dim& across_;  // This dimension leads from one row of a strided tile to the next.

  Group group_{};
  Offsets origin_;       // The group starts here.
  uint64_t offset_ = 0;  // The tile starts here.
  Tile tile_{};

  Stage input_;  // A kernel also writes its output here.
  Stage tangent_;
  Stage spare_;  // This holds a tile between its conversion and its rearrangement.
  Stage mask_;
  size_t live_steps_[kMaxRows];
  Table line_table_;
  Table step_table_;
};

}  // namespace jmo::cpu
