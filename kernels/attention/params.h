// Attention's sizes and strides, and the run-time parameters of its GPU kernels. Host code includes
// this file too, so it holds only plain data that has the same layout under every compiler.
#pragma once

// These are the arrays that may be broadcast along the batch axes.
enum BatchOperand {
  kBias,
  kMask,
  kScale,
  kQueryLengths,
  kKeyLengths,
  kOffsets,
  kBiasGradient,
  kBatchOperands,
};

// Strides count elements, and are 0 along an axis on which an array has size 1.
struct BatchAxis {
  uint64_t size;
  uint64_t strides[kBatchOperands];
};

struct ScoreStrides {
  uint64_t head;
  uint64_t query;
  uint64_t key;
};

enum { kMaxBatchAxes = 32 };

struct AttentionShape {
  uint64_t batch;  // This is the product of all the batch axes.
  int queries;
  int keys;
  int heads;
  int key_heads;
  int head_size;
  int batch_rank;
  // The forward pass divides its weights by 2^headroom, which is at least the number of keys. A
  // weighted sum of finite values then cannot overflow before it is divided by the total weight.
  int headroom;
  int has_residual_cotangent;
  long left;  // Both sides of the window lie within 2^40 of zero.
  long right;
  ScoreStrides bias;
  ScoreStrides mask;
  ScoreStrides bias_gradient;
  BatchAxis batch_axes[kMaxBatchAxes];  // These are the axes larger than 1, innermost first.
};

// The summary of a mask has one byte for each cell, which is a square of this many queries and
// keys.
enum { kCell = 64 };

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
  int mask_rows;
  int mask_columns;
  // If the call has lengths or offsets, the bit for their BatchOperand is set here.
  uint32_t present;
  AttentionShape shape;
};
