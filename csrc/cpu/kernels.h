// The seam between the traversal, which is compiled once and knows no element type, and the kernels
// of the families, which are compiled once per instruction set and know no geometry.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/core/dtype.h"
#include "csrc/cpu/attention/tasks.h"
#include "csrc/families/op.h"

namespace jmo::cpu {

// An operator takes this many vectors at a time.
inline constexpr int kBatch = 8;

// A state only ever accumulates positions from one aligned span of this many, and then is merged.
// That bounds rounding errors, and lets a 32-bit lane hold a count or a position.
inline constexpr int kSpanBits = 15;
inline constexpr uint64_t kSpan = uint64_t{1} << kSpanBits;

inline constexpr size_t kCacheLine = 64;

// A hint, which is harmless past the end of a buffer. GCC deletes calls to a function that does
// nothing else, so this one and any such wrapper must always be inlined.
[[gnu::always_inline]] inline void prefetch(const void* base, size_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead));
}

// Consecutive positions ("steps") of some adjacent lines, as a matrix with contiguous rows. Kernels
// for rows find a line in each row of it; kernels for columns find a step there.
struct Tile {
  size_t lines;
  size_t steps;
  uint64_t position;  // of the first step

  const void* input;
  const void* tangent;
  void* output;
  size_t stride;    // of those three, in elements
  size_t readable;  // elements from `input` on that a load may touch, in the tile or not

  const uint8_t* mask;
  size_t mask_stride;
  size_t mask_readable;

  const size_t* live_steps;  // for each row, if rows can end early
};

// Where finished lines go.
struct Results {
  void* values;     // or null
  void* positions;  // or null
  DType index;
  double correction;
};

// What Kernels::in_cache works with.
struct Workspace {
  const void* scales;
  void* states;
  void* scratch;  // of any size: more of it saves time, and changes no result
  size_t scratch_bytes;
};

struct Request {
  Op op;
  DType input;
  DType output;
  bool rows;
  bool masked;
  bool widened;  // tiles will be in the arithmetic type, whatever the input's
};

using Convert = void (*)(const void* from, void* to, size_t count);

// One operator, specialised for a Request. A state holds one line in each of its lanes, except that
// a row has a whole state to itself until `merge_lanes`.
struct Kernels {
  size_t lanes;
  size_t state_bytes;
  size_t tile_bytes;   // per element of a tile
  size_t value_bytes;  // per value that a reduction's `finish` yields

  Convert widen;   // from the input to a tile; null if the bits are the same
  Convert narrow;  // from a written tile or finished values to the output; likewise

  // `scales` has one entry per line, padded to whole vectors. Reductions ignore it.
  void (*start)(void* states, size_t count, const void* scales);
  void (*accumulate)(const Tile& tile, void* states);
  void (*merge)(void* states, const void* later, size_t count);
  void (*merge_lanes)(void* states, size_t lines);
  void (*finish)(const void* states, size_t lines, const Results& results);

  // The second pass of softmax and its tangents, given the values from `finish`.
  void (*write)(const Tile& tile, const void* values);

  // If not null, does all of the above for a tile of whole lines that stays in cache.
  void (*in_cache)(const Tile& tile, const Workspace& workspace);
};

// Fills and sampling take settings. Their lines are contiguous, so they need no plan and no tiles.

// Adjacent elements of one line of a fill. Their indices all have the same high word.
struct Piece {
  const uint32_t* settings;
  uint64_t index;  // of the first
  size_t count;
  void* output;
  const void* input;   // or null
  size_t readable;     // elements from `input` on that a load may touch
  bool fused = false;  // as in the Problem
};

// How many indices from this one on have its high word.
static constexpr uint64_t until_carry(uint64_t index) { return (~index & UINT32_MAX) + 1; }

// The logits of one draw.
struct Row {
  const uint32_t* settings;
  const void* input;
  size_t length;
  bool has_min_p;
};

struct Drawn {
  float peak;
  float cutoff;
  int32_t position;
};

// Adjacent rows of a top-k, with their results.
struct Selection {
  DType dtype;
  const void* input;
  size_t rows;
  size_t length;
  size_t k;
  void* values;
  int32_t* positions;
  void* scratch;  // for two elements and a position, room(k) times

  [[gnu::always_inline]] static constexpr size_t room(size_t k) { return k / 32 * 64 + 320; }
};

// Of a dense matrix. It returns false, having done nothing, if a side is too short for it.
using Transpose = bool (*)(const void* from, void* to, size_t height, size_t width);
using FillKernel = void (*)(const Piece& piece);
using SampleKernel = Drawn (*)(const Row& row);

// All that an instruction set exports. Each throws if the op has no kernel.
struct Selectors {
  uint64_t lanes;  // in a vector of f32
  Kernels (*select_kernels)(const Request& request);
  FillKernel (*select_fill)(Op op, DType dtype);
  SampleKernel (*select_sample)(DType dtype);
  void (*top_k)(const Selection& task);
  AttentionKernels attention;
  Transpose transpose_words;
};

// Compiled once, so that no instruction set has its own copy of std::string's functions.
[[noreturn]] void throw_no_kernel(Op op);

}  // namespace jmo::cpu
