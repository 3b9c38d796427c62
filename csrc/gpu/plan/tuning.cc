// The tuning for Apple's GPUs, and the means to override any tuning in a running process.
#include "csrc/gpu/plan/tuning.h"

#include <algorithm>
#include <mutex>

#include "csrc/core/error.h"

namespace jmo::gpu {
namespace {

// These values have not been measured. A group of 256 threads holds an f32 row of up to 4096
// elements, which is also where MLX starts to loop. Apple's GPUs run a tenth as many threads as
// NVIDIA's, and a stash would take the threadgroup memory that they need to stay occupied.
constexpr Tuning apple() {
  Tuning t;
  t.max_grid_threads = 0xffffffff;
  t.shared_bytes = 32 * 1024;
  t.byte_fill_unit = 4;
  // Blits have been known to leave part of a buffer over 4 GiB unwritten.
  t.byte_fill_limit = uint64_t{1} << 31;
  t.stream_depth = 4;
  t.threads = t.resident_threads = t.stream_threads = t.reduce_threads = 256;
  t.search_threads = 256;
  t.search_depth = 2;
  t.stash_bytes = 0;
  t.busy_elements = 8;
  t.busy_groups = 128;
  t.busy_threads = 1 << 16;

  // A thread has at most 128 registers, and its sums get half of them. Blocks of 8 rows then leave
  // room for a whole head. Copies do not overlap arithmetic on these GPUs, so a second stage would
  // not help.
  t.tile_block_rows = 8;
  t.tile_blocks = 1;
  t.tile_columns = 32;
  t.tile_stages = 1;
  t.tile_bytes = t.shared_bytes;
  t.tile_sums = 64;
  t.tile_joint_from = 0;
  t.multiprocessors = 40;  // A Max chip has up to this many GPU cores.
  t.multiprocessor_bytes = 64 * 1024;
  t.cached_bytes = 4 << 20;

  t.pair_registers = 64;
  t.pair_run = 4;
  t.pair_tile_bytes = 8 << 10;
  t.pair_small_cost = 1 << 24;
  t.pair_busy_threads = t.busy_threads;
  t.pair_selecting_threads = t.busy_threads / 4;

  // While the display is on, macOS is reported to end GPU work of 2^34 to 2^35 multiply-adds. A
  // launch of this size would take 30 ms on an M1 at a fifth of its top speed, and has room for
  // enough threadgroups to fill a Max chip.
  t.launch_products = uint64_t{1} << 33;
  t.group_products = t.launch_products / 256;
  return t;
}

struct Field {
  const char* name;
  uint64_t Tuning::* member;
  uint64_t least;
  uint64_t most;
  bool power_of_two;
};

constexpr uint64_t kAny = uint64_t{1} << 40;

constexpr Field kFields[] = {
    {"max_threads", &Tuning::max_threads, 32, 1024, true},
    {"max_grid_threads", &Tuning::max_grid_threads, 1024, 0xffffffff, false},
    {"threads", &Tuning::threads, 32, 1024, true},
    {"depth", &Tuning::depth, 1, 16, true},
    {"softmax_lanes", &Tuning::softmax_lanes, 1, 32, true},
    {"reduce_lanes", &Tuning::reduce_lanes, 1, 32, true},
    {"ragged_from", &Tuning::ragged_from, 1, kAny, false},
    {"framed_from", &Tuning::framed_from, 256, kAny, false},
    {"column_width", &Tuning::column_width, 1, 16, true},
    {"bundle_bytes", &Tuning::bundle_bytes, 16, 128, true},
    {"bundle_from", &Tuning::bundle_from, 0, kAny, false},
    {"column_bytes", &Tuning::column_bytes, 16, 2048, true},
    {"held_bytes", &Tuning::held_bytes, 16, 2048, true},
    {"resident_threads", &Tuning::resident_threads, 32, 1024, true},
    {"stream_threads", &Tuning::stream_threads, 32, 1024, true},
    {"stream_bytes", &Tuning::stream_bytes, 1, kAny, false},
    {"stream_depth", &Tuning::stream_depth, 1, 16, true},
    {"part_threads", &Tuning::part_threads, 32, 1024, true},
    {"reduce_threads", &Tuning::reduce_threads, 32, 1024, true},
    {"row_tiles", &Tuning::row_tiles, 1, kAny, false},
    {"weighted_row_tiles", &Tuning::weighted_row_tiles, 1, kAny, false},
    {"edged_row_tiles", &Tuning::edged_row_tiles, 1, kAny, false},
    {"column_tiles", &Tuning::column_tiles, 1, kAny, false},
    {"stash_bytes", &Tuning::stash_bytes, 0, kAny, false},
    {"busy_groups", &Tuning::busy_groups, 0, kAny, false},
    {"busy_threads", &Tuning::busy_threads, 0, kAny, false},
    {"split_from", &Tuning::split_from, 2, kAny, false},
    {"search_bins", &Tuning::search_bins, 32, 2048, true},
    {"search_threads", &Tuning::search_threads, 32, 1024, true},
    {"search_depth", &Tuning::search_depth, 1, 16, true},
    {"split_search_from", &Tuning::split_search_from, 0, kAny, false},
    {"argmax_depth", &Tuning::argmax_depth, 1, 16, true},
    {"argmax_work", &Tuning::argmax_work, 0, kAny, false},
    {"select_entries", &Tuning::select_entries, 1, kAny, false},
    {"sorted_entries", &Tuning::sorted_entries, 2, 8192, true},
    {"blocks_from", &Tuning::blocks_from, 0, kAny, false},
    {"block_bytes", &Tuning::block_bytes, 16, 2048, true},
    {"byte_fill_limit", &Tuning::byte_fill_limit, 0, kAny, false},
    {"fill_tiles", &Tuning::fill_tiles, 1, kAny, false},
    {"busy_tiles", &Tuning::busy_tiles, 1, kAny, false},
    {"busy_elements", &Tuning::busy_elements, 1, 32, true},
    {"tile_simdgroups", &Tuning::tile_simdgroups, 1, 16, true},
    {"tile_block_rows", &Tuning::tile_block_rows, 8, 16, true},
    {"tile_blocks", &Tuning::tile_blocks, 1, 4, true},
    {"tile_columns", &Tuning::tile_columns, 16, 128, true},
    {"tile_stages", &Tuning::tile_stages, 0, 2, false},
    {"tile_bytes", &Tuning::tile_bytes, 0, kAny, false},
    {"widest_tile_bytes", &Tuning::widest_tile_bytes, 0, kAny, false},
    {"tile_sums", &Tuning::tile_sums, 16, 256, false},
    {"tall_from", &Tuning::tall_from, 0, kAny, false},
    {"tile_own_staged", &Tuning::tile_own_staged, 0, 1, false},
    {"tile_joint_from", &Tuning::tile_joint_from, 0, kAny, false},
    {"joint_simdgroups", &Tuning::joint_simdgroups, 4, 16, true},
    {"joint_gradient_simdgroups", &Tuning::joint_gradient_simdgroups, 4, 16, true},
    {"joint_registers", &Tuning::joint_registers, 0, 256, false},
    {"joint_wide_from", &Tuning::joint_wide_from, 0, kAny, false},
    {"multiprocessors", &Tuning::multiprocessors, 0, 1 << 20, false},
    {"multiprocessor_simdgroups", &Tuning::multiprocessor_simdgroups, 1, 64, false},
    {"part_steps", &Tuning::part_steps, 1, kAny, false},
    {"summary_from", &Tuning::summary_from, 0, kAny, false},
    {"summary_bytes", &Tuning::summary_bytes, 1, 1 << 30, false},
    {"cached_bytes", &Tuning::cached_bytes, 0, kAny, false},
    {"pair_threads", &Tuning::pair_threads, 32, 1024, true},
    {"pair_rows", &Tuning::pair_rows, 1, 8, true},
    {"pair_registers", &Tuning::pair_registers, 0, 256, false},
    {"pair_run", &Tuning::pair_run, 1, 32, true},
    {"pair_tile", &Tuning::pair_tile, 1, 1024, true},
    {"pair_tile_bytes", &Tuning::pair_tile_bytes, 0, kAny, false},
    {"pair_small_cost", &Tuning::pair_small_cost, 0, kAny, false},
    {"pair_busy_threads", &Tuning::pair_busy_threads, 0, kAny, false},
    {"pair_selecting_threads", &Tuning::pair_selecting_threads, 0, kAny, false},
    {"pair_part_columns", &Tuning::pair_part_columns, 1, kAny, false},
    {"launch_products", &Tuning::launch_products, 1, kAny, false},
    {"group_products", &Tuning::group_products, 1, kAny, false},
};

struct Tables {
  std::mutex mutex;
  Tuning apple = gpu::apple();
  Tuning nvidia;
};

// The tables are never destroyed, because XLA's threads may still run a handler while the process
// exits.
Tables& tables() {
  static auto* instance = new Tables;
  return *instance;
}

Tuning overridden(Tuning tuning, std::map<std::string, uint64_t> fields) {
  for (const Field& field : kFields) {
    const auto entry = fields.extract(field.name);
    if (!entry) continue;
    const uint64_t value = entry.mapped();
    if (value < field.least || value > field.most || (field.power_of_two && value & (value - 1))) {
      throw InvalidArgument(entry.key() + " cannot be " + std::to_string(value));
    }
    tuning.*field.member = value;
  }
  if (!fields.empty()) throw InvalidArgument("no tuning field is named " + fields.begin()->first);
  return tuning;
}

}  // namespace

Tuning tuning_for(Maker maker, const Limits& limits) {
  std::lock_guard lock(tables().mutex);
  Tuning tuning = maker == Maker::kApple ? tables().apple : tables().nvidia;
  tuning.max_threads = std::min(tuning.max_threads, limits.threads);
  tuning.shared_bytes = std::min(tuning.shared_bytes, limits.shared_bytes);
  if (maker == Maker::kApple || !limits.has_joint_products) tuning.tile_joint_from = 0;
  return tuning;
}

std::map<std::string, uint64_t> tuning_fields(Maker maker) {
  const Tuning tuning = tuning_for(maker, {});
  std::map<std::string, uint64_t> fields;
  for (const Field& field : kFields) fields[field.name] = tuning.*field.member;
  return fields;
}

void override_tuning(const std::map<std::string, uint64_t>& fields) {
  std::lock_guard lock(tables().mutex);
  tables().apple = overridden(apple(), fields);
  tables().nvidia = overridden(Tuning(), fields);
}

}  // namespace jmo::gpu
