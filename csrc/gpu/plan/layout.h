// Decides how threads cover lines. This is the host's side of kernels/lines/, whose task.h explains
// the terms.
#pragma once

#include "csrc/families/problem.h"
#include "csrc/gpu/launch.h"
#include "csrc/gpu/plan/config.h"
#include "csrc/gpu/plan/tuning.h"

namespace jmo::gpu {

inline constexpr uint64_t kSimdWidth = 32;
// A wave is as many threads as the GPU runs at once. With this many waves, it hardly matters that
// the last is not full.
inline constexpr uint64_t kManyWaves = 6;

uint64_t ceil_pow2(uint64_t n);

// A family's planner constructs a Layout, which chooses the packs. The planner then has it form the
// teams, and add launches to a plan.
class Layout {
 public:
  // `file` defines the entry point. An operator's state takes at most `state_bytes`.
  Layout(const Problem& problem, const Tuning& tuning, const char* file, uint64_t state_bytes,
         bool masked = false, bool limited = false);

  uint64_t pack_bytes() const { return width * element_bytes_; }
  uint64_t teams() const { return threads / lanes; }
  uint64_t results() const { return rows ? 1 : width; }

  // Returns the depth that keeps as many bytes in flight as `wide_loads` loads of 16 bytes, so
  // narrow packs go deeper. Lines with several reduced dimensions stay shallow, because each of
  // their packs costs a division.
  uint64_t full_depth(uint64_t wide_loads) const;
  // Returns the depth for a kernel that is bound by arithmetic, where a deeper tile would only be
  // more code.
  uint64_t busy_depth() const;

  // Gives each line enough lanes to finish in `tiles` tiles, in groups of up to `most_threads`. A
  // tile is at most `most_depth` packs deep, or as deep as the tuning says if that is 0.
  void form_teams(uint64_t tiles, uint64_t most_threads, uint64_t column_bytes = 0,
                  uint64_t most_depth = 0);
  void form_groups(uint64_t most_lanes, uint64_t most_threads, uint64_t column_bytes);
  void cut_tiles(uint64_t most_depth);

  // Returns whether neighbouring threadgroups write parts of the same memory sectors. They should
  // then write at nearly the same time, which the planner arranges by keeping the parts short.
  bool shares_sectors() const;
  // Returns the best number of parts to split each line into.
  uint64_t parts() const;
  uint64_t bytes_per_part() const { return params.lines * results() * state_bytes_; }

  // Returns the name of the strategy for lines that are not split.
  const char* whole_strategy() const;

  // Splits the lines, and launches `kernel` to save the states of each part. Later launches resume
  // from those states.
  Plan launch_parts(const char* kernel);
  // Launches `kernel` to merge the saved states of each line. With `saves`, the merged state
  // replaces the line's first saved state.
  void launch_merge(Plan& plan, const char* kernel, bool saves) const;

  // Adds launches of `kernel`, which is a template whose arguments are the walk and then `op`,
  // unless `op` is empty.
  void launch(Plan& plan, const char* kernel, uint64_t groups,
              uint64_t more_shared_bytes = 0) const;

  const Problem& problem;
  const Tuning& tuning;
  std::string_view op = info(problem.op).msl;
  Config config;  // The family adds its own constants here.
  Params params{};

  const bool rows = problem.geometry.rows;
  const bool nested = problem.geometry.reduced.size() > 1;
  uint64_t bundle = 1, width = 1, frame = 1;
  uint64_t threads = 0, lanes = 0, depth = 0;
  uint64_t scratch_bytes = 0;  // Combining states takes this much threadgroup memory.
  bool ragged = false;         // This is set if rows may start and end partway into a frame.
  bool resident = false;       // This is set if a line is one tile, which stays in registers.

 private:
  uint64_t choose_bundle() const;
  void choose_packs();
  void describe_lines();
  Kernel specialize(const std::string& kernel) const;

  const char* const file_;
  const uint64_t state_bytes_;
  const bool masked_, limited_;
  const bool reduces_ = info(problem.op).reduces();
  const uint64_t element_bytes_ = info(problem.input).bytes;
  bool resumes_ = false, suspends_ = false;
};

}  // namespace jmo::gpu
