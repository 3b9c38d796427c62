// The interface between attention's CPU plans, which are compiled once, and its kernels, which are
// compiled for each instruction set.
//
// The query heads that share a key head are laid out as one matrix, whose row r is head r % group
// of query r / group. The scores of that matrix are computed one tile of keys at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/core/dtype.h"
#include "csrc/cpu/formula/code.h"
#include "kernels/attention/params.h"

namespace jmo::cpu {

inline constexpr int kTileKeys = 128;
inline constexpr int kBandRows = 32;  // A band of this many rows skips hidden keys together.
// The terms of a key's gradient are summed over this many rows at once.
inline constexpr int kGradientRows = 128;

struct Range {
  int begin;
  int end;
};

// These functions are static, so that the linker cannot use one instruction set's copy in place of
// another's.
static constexpr bool is_empty(Range range) { return range.begin >= range.end; }
static constexpr int length(Range range) { return is_empty(range) ? 0 : range.end - range.begin; }

static constexpr Range overlap(Range a, Range b) {
  return {a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
}

// Cuts a range into pieces of length `step`, and returns piece number `index`.
static constexpr Range piece(Range range, int step, int index) {
  return overlap(range, {range.begin + index * step, range.begin + (index + 1) * step});
}

template <class T>
static constexpr T pieces(T count, T step) {
  return (count + step - 1) / step;
}

template <class T>
static constexpr T round_up(T count, T step) {
  return pieces(count, step) * step;
}

struct Elements {
  void* data;  // This is null if the call does not have the array.
  DType dtype;
  uint64_t count;
  int width;  // This is the size of the last axis.
};

// The code of a score or mask function. Its points are rows, and its lanes are keys. It takes the
// scores as its inputs, and sets a state for each result. Those lie kTileKeys words apart.
struct Function {
  const Instruction* code;  // This is null if the call does not have the function.
  size_t code_size;
  const Source* sources;
  size_t source_count;
  size_t frame_bytes;
};

// What a mask function, with the other masks, leaves of one query's keys.
struct Span {
  Range keys;
  bool has_holes;
};

struct FieldCounts {
  int floats;
  int all;
};

struct Attention {
  const AttentionShape& shape;
  int group;      // This many query heads share each key head.
  bool few_rows;  // If this is set, the rows are too few to repay transposing the keys.
  int step_keys;  // A tile of the forward pass has this many keys, up to kTileKeys.
  int most_rows;  // A block has at most this many rows, over all its key heads.
  Elements query, key, value, bias, mask, output;
  float* statistics;
  FieldCounts query_fields, key_fields;
  int dropout_bits;
  Function score_function = {}, mask_function = {};
  // If this is not null, it has the shape (batch, span_heads, queries). There are as many heads as
  // the query has, or one.
  const Span* spans = nullptr;
  int span_heads = 1;
};

struct AttentionGradient : Attention {
  Elements cotangent, query_gradient, key_gradient, value_gradient, bias_gradient;
  const float* residual_cotangent;  // This may be null.
  float* query_sums;
  size_t pitch;  // The rows of the GradientSums lie this many floats apart.
};

struct Fields {
  const uint32_t* floats;
  const uint32_t* ints;
};

// One batch entry. Each query i below `queries` sees the keys that are below `keys` and in [i +
// from, i + to).
struct Entry {
  uint64_t index;
  uint64_t bias;  // The entry starts at these offsets in the bias and the mask.
  uint64_t mask;
  float scale;
  int queries;
  int keys;
  int64_t from;
  int64_t to;
  // These point to the entry's part of each operand, or are null.
  const float* sinks;
  const uint32_t *dropout, *dropout_starts;
  Fields query_fields, key_fields, tables;
};

// Returns the keys that the lengths and the window let any of these queries see.
static constexpr Range keys_seen(const Entry& entry, Range queries) {
  const auto clamp = [&](int64_t key) { return key < 0 ? 0 : key > entry.keys ? entry.keys : key; };
  queries = overlap(queries, {0, entry.queries});
  if (is_empty(queries)) return {};
  return {int(clamp(queries.begin + entry.from)), int(clamp(queries.end - 1 + entry.to))};
}

// A block is a range of the rows of `group` adjacent query heads. If it spans several key heads, it
// has the same rows for each.
struct Block {
  Entry entry;
  int head;
  int group;
  Range rows;
  int key_heads = 1;
};

static constexpr Range keys_seen(const Block& block) {
  return keys_seen(block.entry,
                   {block.rows.begin / block.group, pieces(block.rows.end, block.group)});
}

// A query's sums for the score function's floats follow those of its gradient, at this column.
static constexpr int first_field_sum(const AttentionShape& shape) {
  return round_up(shape.head_size, 16);
}

// The gradients while they are being summed. Each pointer is to the first of the rows or keys that
// it is passed with.
struct GradientSums {
  float* query;
  float* key;
  float* value;
};

// The functions that an instruction set provides for attention. Scratch memory and states start on
// a cache line, and their sizes are whole cache lines.
struct AttentionKernels {
  size_t strip_bytes;  // The functions must be scheduled for strips of this size.
  size_t (*pitch)(int columns);
  size_t (*scratch_bytes)(const Attention& call);
  size_t (*state_bytes)(const Attention& call);

  // Finds the span of each of a block's rows, for a call that has no spans yet.
  void (*find_spans)(const Attention& call, const Block& block, Span* spans, void* scratch);

  // Computes a block's state from one part of its keys.
  void (*attend)(const Attention& call, const Block& block, Range keys, void* state, void* scratch);

  // Merges the states of a block's parts, which are adjacent in memory, and writes the block's
  // output and statistics.
  void (*finish)(const Attention& call, const Block& block, void* states, int parts, void* scratch);

  size_t (*gradient_scratch_bytes)(const Attention& call);

  // Writes the first of each row's query sums. This function and write_queries take up to
  // kGradientRows rows.
  void (*start_queries)(const AttentionGradient& call, const Block& block, void* scratch);

  // Adds to the gradients the terms of one tile of keys with any number of rows, from the last rows
  // to the first.
  void (*add_terms)(const AttentionGradient& call, const Block& block, Range keys,
                    const GradientSums& sums, void* scratch);

  // These two functions write finished sums to the results.
  void (*write_queries)(const AttentionGradient& call, const Block& block, float* sums,
                        void* scratch);
  void (*write_keys)(const AttentionGradient& call, const Block& block, Range keys,
                     const GradientSums& sums);

  // Adds the gradient of a block's scores, for one tile of keys, to rows that are `pitch` apart.
  void (*add_score_gradient)(const AttentionGradient& call, const Block& block, Range keys,
                             float* sums, size_t pitch, void* scratch);

  // Multiplies `count` floats by a factor, and rounds them into an array. The row must be readable
  // to the end of its cache line.
  void (*write_row)(const float* row, int count, float factor, const Elements& to, uint64_t at);
};

}  // namespace jmo::cpu
