// Attention's sizes and strides, and the run-time parameters of its GPU kernels. Host code includes
// this file too, so it holds only plain data that has the same layout under every compiler.
#pragma once

// Says where the elements lie in an array that may be broadcast. Strides count elements, and are 0
// along an axis on which the array has size 1.
struct Strides {
  uint64_t batch_axes;  // Bit i is set if the array has the i-th of the shape's batch axes.
  uint64_t entry;       // A batch entry has this many elements. It is 0 if the array is absent.
  uint64_t head;
  uint64_t query;
  uint64_t key;
};

// The operands that hold the floats or the ints for the user's functions.
struct FieldStrides {
  Strides floats;
  Strides ints;
};

// The words of a query or a key end with its position, first as an int and then as a float.
enum { kPositionWords = 2 };

// One batch entry's settings for dropout. A pair is kept if its random bits are at most the limit.
struct DropoutSettings {
  uint32_t key[2];
  uint32_t limit[2];  // The low word comes first.
  float factor;
};

enum { kMaxBatchAxes = 32 };

struct AttentionShape {
  uint64_t batch;  // This is the product of all the batch axes.
  int queries;
  int keys;
  int heads;
  int key_heads;
  int head_size;
  int value_size;
  int batch_rank;
  // The forward pass divides its weights by 2^headroom, which is at least the number of keys. A
  // weighted sum of finite values then cannot overflow before it is divided by the total weight.
  int headroom;
  int has_residual_cotangent;
  int query_sums;  // The backward pass gives this many sums for each query.
  long left;       // Both sides of the window lie within 2^40 of zero.
  long right;
  Strides scale, bias, mask, query_lengths, key_lengths, offsets, sinks;
  Strides dropout, dropout_starts, bias_gradient;
  FieldStrides query_fields, key_fields, tables;
  uint64_t batch_sizes[kMaxBatchAxes];  // These are the axes larger than 1, innermost first.
};

// The cells of a mask's summary have this size. Those of a mask function's may be larger.
enum { kLeastCellBits = 6 };

// The run-time parameters that the planner passes to a GPU kernel.
struct AttentionParams {
  // This launch starts at this threadgroup.
  uint64_t first_group;
  // This launch runs this chunk of its groups' walks (see chunk.h).
  uint64_t chunk;
  uint64_t chunks;
  uint64_t chunk_steps;
  // The sums that wait between chunks start at this byte of the workspace.
  uint64_t carried;
  // The kernel has this many units. A unit is a matrix that is cut into tiles, such as one head of
  // one batch entry.
  uint64_t units;
  // This many units run together and share the cache. They are called a cohort.
  uint64_t cohort;
  // This many terms add up to one tile of the bias's gradient.
  uint64_t terms;
  // The parts' sums start at this byte of the workspace, after the mask's summary.
  uint64_t partials;
  // One part saves this many floats, in two arrays.
  uint64_t part_size;
  // The first of those two arrays has this many floats.
  uint64_t first_size;
  // A unit has this many tiles.
  int tiles;
  // This many threadgroups share the work of one tile.
  int parts;
  // The summary covers matrices of this size, with one byte for each square cell. A cell has
  // 2^cell_bits queries and keys.
  int mask_rows;
  int mask_columns;
  int cell_bits;
  Strides summary;
  AttentionShape shape;
};
