// The figures by which the GPU planners choose their strategies and sizes.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "csrc/gpu/launch.h"

namespace jmo::gpu {

// Everything that a planner knows besides its problem. Thread counts are powers of two, from 32 to
// 1024. The values here are for NVIDIA GPUs, and were tuned on an H200 with 132 multiprocessors
// (see docs/performance.md). tuning.cc has the values that differ for Apple's GPUs.
struct Tuning {
  // The call's buffers.

  // Every buffer that holds packs starts at a multiple of 16 bytes.
  bool aligned = true;
  // The workspace has this size. A plan can make do with any amount.
  uint64_t workspace_bytes = UINT64_MAX;

  // The device's limits.

  // A threadgroup has at most this many threads.
  uint64_t max_threads = 1024;
  // A launch has at most this many threads.
  uint64_t max_grid_threads = 0x7fffffffull * 32;
  // A threadgroup has at most this much threadgroup memory.
  uint64_t shared_bytes = 227 * 1024;
  // A blit or a memset fills a multiple of this many bytes.
  uint64_t byte_fill_unit = 1;
  // A blit or a memset is used for up to this many bytes.
  uint64_t byte_fill_limit = UINT64_MAX;

  // The sizes of packs and tiles.

  // From this many full packs in a row, ragged full packs beat narrower packs that fit exactly.
  uint64_t ragged_from = 4;
  // From this many full packs in a row, a softmax aligns its tiles to cache lines.
  uint64_t framed_from = 2048;
  // A pack has at most this many columns, because each needs a state of its own.
  uint64_t column_width = 4;
  // Bundling aligns the rows of a walk down columns to this many bytes.
  uint64_t bundle_bytes = 128;
  // From this many bytes of input, bundling pays for a softmax.
  uint64_t bundle_from = 8 << 20;
  // A thread has this many 16-byte loads in flight.
  uint64_t depth = 4;
  // A thread of a streamed softmax has this many 16-byte loads in flight.
  uint64_t stream_depth = 8;

  // The threads in a threadgroup.

  // A group has this many threads, unless a line needs more. The next four fields limit how many.
  uint64_t threads = 128;
  // This is the limit for a softmax that holds its lines in registers.
  uint64_t resident_threads = 512;
  // This is the limit for a softmax that streams its lines.
  uint64_t stream_threads = 1024;
  // This is the limit for a softmax that splits its lines.
  uint64_t part_threads = 256;
  // This is the limit for a reduction.
  uint64_t reduce_threads = 512;

  // Teams. More lanes shorten each thread's walk, but cost more to combine.

  // A row of a softmax has at least this many lanes, because fewer would fragment its stores.
  uint64_t softmax_lanes = 4;
  // A reduced row that takes several tiles has at least this many lanes.
  uint64_t reduce_lanes = 8;
  // A thread walks this many tiles in a reduction of rows that fill their tiles.
  uint64_t row_tiles = 2;
  // It walks this many instead if the elements have weights, since those tiles are half as large.
  uint64_t weighted_row_tiles = 4;
  // A thread walks this many tiles in a reduction of rows that do not fill their tiles.
  uint64_t edged_row_tiles = 8;
  // A thread walks this many tiles in a reduction of columns.
  uint64_t column_tiles = 16;
  // A thread walks this many bytes in a streamed softmax.
  uint64_t stream_bytes = 256;
  // Up to this many of those bytes may wait in threadgroup memory for the second pass.
  uint64_t stash_bytes = 224;
  // A group reads this many contiguous bytes at each step down its columns.
  uint64_t column_bytes = 256;
  // This replaces column_bytes for a softmax that keeps its columns on the chip.
  uint64_t held_bytes = 128;

  // Splitting lines into parts.

  // A softmax with fewer threadgroups than this is split.
  uint64_t busy_groups = 2 * 132;
  // The device runs this many threads at once.
  uint64_t busy_threads = 1024 * 132;
  // From this many tiles in a line, a second launch pays.
  uint64_t split_from = 4;

  // Radix selection and top-k.

  // A histogram has at most this many bins, with which three rounds settle an f32.
  uint64_t search_bins = 2048;
  // A group that searches one part of a row has this many threads.
  uint64_t search_threads = 512;
  // Each of those threads has this many 16-byte loads in flight.
  uint64_t search_depth = 1;
  // A search is split only if a row has this many entries for each launch that the split takes.
  uint64_t split_search_from = 8192;
  // A thread holds this many 16-byte loads during rounds of argmax.
  uint64_t argmax_depth = 8;
  // Rounds of argmax beat a search while k times the length of a row is at most this.
  uint64_t argmax_work = 1 << 15;
  // If there are enough rows, each thread of top-k's search takes this many entries.
  uint64_t select_entries = 32;
  // A group sorts at most this many entries at once.
  uint64_t sorted_entries = 4096;
  // From this many entries in a row, top-k first finds the max of each block.
  uint64_t blocks_from = 2048;
  // Such a block has at least this many bytes.
  uint64_t block_bytes = 128;

  // The tiles of fills.

  // A thread walks this many tiles in a fill that is bound by memory, if there is enough work.
  uint64_t fill_tiles = 2;
  // A thread walks this many tiles in a fill that is bound by arithmetic.
  uint64_t busy_tiles = 16;
  // A thread takes this many elements in each tile of such a fill.
  uint64_t busy_elements = 16;

  // Attention. The planner takes the largest tile that these limits allow.

  // A threadgroup has at most this many SIMD groups.
  uint64_t tile_simdgroups = 4;
  // A block has this many rows, which must be 8 or 16.
  uint64_t tile_block_rows = 16;
  // A SIMD group takes at most this many blocks of rows.
  uint64_t tile_blocks = 2;
  // From this many elements in a head (its rows times its size), more than one block pays.
  uint64_t tall_from = 1 << 17;
  // A passing tile has at most this many rows.
  uint64_t tile_columns = 64;
  // At most this many passing tiles are in threadgroup memory at once.
  uint64_t tile_stages = 2;
  // A group's tiles take at most this much threadgroup memory.
  uint64_t tile_bytes = 113 * 1024;
  // This replaces tile_bytes for joint products of heads of over 192 elements.
  uint64_t widest_tile_bytes = 227 * 1024;
  // A thread's sums take at most this many registers.
  uint64_t tile_sums = 192;
  // If this is 1, an own tile may be staged in threadgroup memory.
  uint64_t tile_own_staged = 1;
  // From this head size, four SIMD groups join in products of half precision. 0 means never.
  uint64_t tile_joint_from = 33;
  // With joint products, a threadgroup of the forward pass has at most this many SIMD groups.
  uint64_t joint_simdgroups = 8;
  // This replaces joint_simdgroups in the backward pass.
  uint64_t joint_gradient_simdgroups = 4;
  // With joint products, a thread needs this many registers besides its sums.
  uint64_t joint_registers = 32;
  // From this many keys in a window, a forward pass with narrow heads takes tiles of 128 keys.
  uint64_t joint_wide_from = 1024;
  // The device has this many multiprocessors. A kernel that would leave half of them idle is split.
  uint64_t multiprocessors = 132;
  // A multiprocessor has this much threadgroup memory.
  uint64_t multiprocessor_bytes = 228 * 1024;
  // This many SIMD groups keep a multiprocessor busy.
  uint64_t multiprocessor_simdgroups = 16;
  // At least this many tiles pass each part of a split.
  uint64_t part_steps = 4;
  // From this many keys, a mask is summarised.
  uint64_t summary_from = 256;
  // The summary of a mask function takes at most this much for each 64 queries or keys.
  uint64_t summary_bytes = 4096;
  // The passing tiles of a cohort may take this much of the last-level cache.
  uint64_t cached_bytes = 16 << 20;

  // Reductions over all pairs.

  // A threadgroup has this many threads.
  uint64_t pair_threads = 128;
  // A thread takes at most this many rows.
  uint64_t pair_rows = 4;
  // Those rows and their states take at most this many registers.
  uint64_t pair_registers = 176;
  // A thread takes at most this many columns in each turn of its loop.
  uint64_t pair_run = 8;
  // A thread takes at most this many columns of a tile.
  uint64_t pair_tile = 128;
  // A tile takes at most this much threadgroup memory.
  uint64_t pair_tile_bytes = 16 << 10;
  // Below this many instructions in all, threads share rows until they fill the GPU.
  uint64_t pair_small_cost = 1 << 27;
  // The columns are cut into parts until there are this many threads.
  uint64_t pair_busy_threads = 2048 * 132;
  // This replaces pair_busy_threads for top-k.
  uint64_t pair_selecting_threads = 256 * 132;
  // A thread takes at least this many columns of a part.
  uint64_t pair_part_columns = 64;

  // The watchdog, which attention and the pairwise reductions could trip.

  // A launch does at most this many multiply-adds, or other instructions of a formula.
  uint64_t launch_products = UINT64_MAX;
  // A threadgroup does at most this many multiply-adds in a launch. A longer walk is cut into
  // chunks.
  uint64_t group_products = UINT64_MAX;
};

enum class Maker { kApple, kNvidia };

Tuning tuning_for(Maker maker, const Limits& limits);

// Returns the current values of the fields that override_tuning() accepts.
std::map<std::string, uint64_t> tuning_fields(Maker maker);

// Replaces the named fields in the result of every later tuning_for(). Tests use this to reach each
// strategy with small arrays, and it is also how the values are tuned. An empty map restores the
// built-in values.
void override_tuning(const std::map<std::string, uint64_t>& fields);

}  // namespace jmo::gpu
