// How threads cover lines: the host's side of kernels/lines/, whose task.h explains the terms.
#pragma once

#include "csrc/families/problem.h"
#include "csrc/gpu/launch.h"
#include "csrc/gpu/plan/config.h"
#include "csrc/gpu/plan/tuning.h"

namespace jmo::gpu {

inline constexpr uint64_t kSimdWidth = 32;
inline constexpr uint64_t kManyWaves = 6;

inline uint64_t ceil_div(uint64_t a, uint64_t b) { return (a + b - 1) / b; }
uint64_t ceil_pow2(uint64_t n);

// A family's planner makes one, which chooses the packs. It then forms teams, and launches.
class Layout {
 public:
  // `file` has the entry point. An operator's state takes at most `state_bytes`.
  Layout(const Problem& problem, const Tuning& tuning, const char* file, uint64_t state_bytes,
         bool masked = false, bool limited = false);

  uint64_t pack_bytes() const { return width * element_bytes_; }
  uint64_t teams() const { return threads / lanes; }
  uint64_t results() const { return rows ? 1 : width; }

  // Narrow packs go deeper, to keep as many bytes in flight. A nested pack costs a division.
  uint64_t full_depth(uint64_t wide_loads) const;
  // Where arithmetic binds, a deeper tile would only be more code.
  uint64_t busy_depth() const;

  // Gives each line enough lanes to finish in `tiles` tiles, in groups of up to `most_threads`.
  // Tiles are at most `most_depth` deep, or else as deep as the tuning says.
  void form_teams(uint64_t tiles, uint64_t most_threads, uint64_t column_bytes = 0,
                  uint64_t most_depth = 0);
  void form_groups(uint64_t most_lanes, uint64_t most_threads, uint64_t column_bytes);
  void cut_tiles(uint64_t most_depth);

  // Whether neighbouring groups write parts of the same memory sectors. They must then do it at
  // nearly the same time, which short parts see to.
  bool shares_sectors() const;
  // How many parts each line is best split into.
  uint64_t parts() const;
  uint64_t bytes_per_part() const { return params.lines * results() * state_bytes_; }

  // The strategy's name, if lines stay whole.
  const char* whole_strategy() const;

  // Splits the lines, and launches `kernel` to save each part's states. Later launches resume.
  Plan launch_parts(const char* kernel);
  // Launches `kernel` to merge each line's states, and with `saves` to leave them as its first.
  void launch_merge(Plan& plan, const char* kernel, bool saves) const;

  // `kernel` is a template that takes the walk, and then `op` unless that is empty.
  void launch(Plan& plan, const char* kernel, uint64_t groups,
              uint64_t more_shared_bytes = 0) const;

  const Problem& problem;
  const Tuning& tuning;
  std::string_view op = info(problem.op).msl;
  Config config;  // the family's own part
  Params params{};

  const bool rows = problem.geometry.rows;
  const bool nested = problem.geometry.reduced.size() > 1;
  uint64_t bundle = 1, width = 1, frame = 1;
  uint64_t threads = 0, lanes = 0, depth = 0;
  uint64_t scratch_bytes = 0;  // threadgroup memory for combining states
  bool ragged = false;         // rows may start and end partway into a frame
  bool resident = false;       // a line is one tile, which stays in registers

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
