// The interface between the two sides of the CPU code. The traversals are compiled once, and know
// the geometry of a problem but no element type. The kernels are compiled once for each instruction
// set, and know the element types but no geometry.
//
// A line is the set of elements that are reduced together, and a step is a position along it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/core/dtype.h"
#include "csrc/cpu/attention/tasks.h"
#include "csrc/cpu/pairwise/tasks.h"
#include "csrc/families/op.h"

namespace jmo::cpu {

// An operator takes this many vectors at a time, which are called a batch.
inline constexpr int kBatch = 8;

// A state accumulates the steps of only one aligned span of this length, and is then merged into
// the line's state. That bounds the rounding errors, and lets a 32-bit lane hold a count or a
// position.
inline constexpr int kSpanBits = 15;
inline constexpr uint64_t kSpan = uint64_t{1} << kSpanBits;

inline constexpr size_t kCacheLine = 64;

// A prefetch is only a hint, so it is harmless past the end of a buffer. GCC deletes calls to a
// function that does nothing but prefetch, so this function and any wrapper of it must always be
// inlined.
[[gnu::always_inline]] inline void prefetch(const void* base, size_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead));
}

// A tile holds consecutive steps of some adjacent lines, as a matrix with contiguous rows. In the
// kernels for rows, each row of the matrix is a line. In the kernels for columns, each row is a
// step.
struct Tile {
  size_t lines;
  size_t steps;
  uint64_t position;  // The tile's first step is at this position in its lines.

  const void* input;
  const void* tangent;
  void* output;
  // The rows of those three matrices are this many elements apart.
  size_t stride;
  // A load may touch this many elements from `input` on, whether or not they are in the tile.
  size_t readable;

  const void* mask;  // It holds bytes, or weights of the arithmetic type.
  size_t mask_stride;
  size_t mask_readable;

  const size_t* live_steps;  // If rows can end early, this gives the number of live steps in each.
};

// The arrays that receive the results of finished lines.
struct Results {
  void* values;     // This is null if the op yields no values.
  void* positions;  // This is null if the op yields no positions.
  DType index;
  double correction;
};

// The memory that Kernels::in_cache works with.
struct Workspace {
  const void* scales;
  void* states;
  void* values;   // This has room for what `finish` yields.
  void* scratch;  // The scratch may have any size. More of it saves time, and changes no result.
  size_t scratch_bytes;
};

struct Request {
  Op op;
  DType input;
  DType output;
  bool rows;
  bool masked;
  bool short_rows;  // If this is set, tiles hold whole rows, and each row gets a lane of a state.
  bool widened;  // If this is set, tiles hold the arithmetic type, whatever the input's dtype is.
};

using Convert = void (*)(const void* from, void* to, size_t count);

// The functions of one operator, specialised for a Request. A state is a struct of vectors, with
// one line in each lane. In the kernels that have `merge_lanes`, however, each row has a whole
// state to itself until that is called.
struct Kernels {
  size_t lanes;
  size_t state_bytes;
  size_t tile_bytes;   // An element of a tile has this size.
  size_t value_bytes;  // A value that a reduction's `finish` yields has this size.

  // This converts the input into a tile. It is null if the bits stay the same.
  Convert widen;
  // This converts a written tile, or finished values, into the output. It too may be null.
  Convert narrow;

  // `scales` has one entry for each line, and is padded to whole vectors. Reductions ignore it.
  void (*start)(void* states, size_t count, const void* scales);
  void (*accumulate)(const Tile& tile, void* states);
  void (*merge)(void* states, const void* later, size_t count);
  void (*merge_lanes)(void* states, size_t lines);
  void (*finish)(const void* states, size_t lines, const Results& results);

  // This is the second pass of softmax and its derivatives, which takes the values from `finish`.
  void (*write)(const Tile& tile, const void* values);

  // If this is not null, it does all the passes for a tile of whole lines that stays in cache.
  void (*in_cache)(const Tile& tile, const Workspace& workspace);
  bool stashes;  // If this is set, `in_cache` can use scratch.
};

// Fills and sampling read their parameters from a settings operand. Their lines are contiguous, so
// they need no Plan and no tiles.

// A piece is a run of adjacent elements in one line of a fill, whose 64-bit indices all have the
// same high word.
struct Piece {
  const uint32_t* settings;
  uint64_t index;  // This is the index of the first element.
  size_t count;
  void* output;
  const void* input;   // This is null if the fill has no input.
  size_t readable;     // A load may touch this many elements from `input` on.
  bool fused = false;  // This is set if XLA would round a * b + c only once.
};

// Returns how many indices, from this one on, have the same high word.
static constexpr uint64_t until_carry(uint64_t index) { return (~index & UINT32_MAX) + 1; }

// The logits and the settings for one draw.
struct Row {
  const uint32_t* settings;
  const void* input;
  size_t length;
  bool has_min_p;
};

struct Drawn {
  float row_max;
  float cutoff;
  int32_t position;
};

// Some adjacent rows of a top-k, and the arrays for their results.
struct Selection {
  DType dtype;
  const void* input;
  size_t rows;
  size_t length;
  size_t k;
  void* values;
  int32_t* positions;
  void* scratch;  // The scratch holds room(k) times two elements and a position.

  [[gnu::always_inline]] static constexpr size_t room(size_t k) { return k / 32 * 64 + 320; }
};

// Transposes a dense matrix. Returns false, having done nothing, if a side of the matrix is too
// short for it.
using Transpose = bool (*)(const void* from, void* to, size_t height, size_t width);
using FillKernel = void (*)(const Piece& piece);
using SampleKernel = Drawn (*)(const Row& row);

// The table of everything that an instruction set exports. Each `select` function throws if the op
// has no kernel.
struct Selectors {
  uint64_t lanes;  // A vector of f32 has this many lanes.
  Kernels (*select_kernels)(const Request& request);
  FillKernel (*select_fill)(Op op, DType dtype);
  SampleKernel (*select_sample)(DType dtype);
  void (*top_k)(const Selection& task);
  AttentionKernels attention;
  PairKernels pairwise;
  Transpose transpose_words;
};

// This function is compiled once, so that no instruction set has its own copy of the functions of
// std::string.
[[noreturn]] void throw_no_kernel(Op op);

}  // namespace jmo::cpu
