#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "csrc/core/problem.h"
#include "csrc/plan/tuning.h"

namespace jmo {

// What a kernel is compiled for. It holds no array size. kernels/task.h explains the terms.
struct KernelSpec {
  Op op;
  DType input;
  DType output;
  DType index;
  bool rows;
  bool resident;
  uint32_t threads;
  uint32_t lanes;
  uint32_t width;
  uint32_t depth;
  uint32_t frame;
  uint32_t fold;
  uint32_t state_bytes;    // room for one operator state
  uint32_t scratch_bytes;  // threadgroup memory for combining states
  uint32_t bins;           // in the histogram of the kernel that finds cutoffs, and else zero
  bool ragged;             // rows may start and end partway into a frame
  bool nested;             // there are several reduced dimensions
  bool masked;
  bool scaled;
  bool limited;  // rows have lengths
  bool fused;
  bool wide_ordinals;
  bool stashes;
  bool resumes;
  bool suspends;
};

struct Launch {
  KernelSpec kernel;
  Params params;
  uint32_t groups;
  uint32_t shared_bytes;  // a multiple of 16, and never zero
};

struct Plan {
  std::string_view strategy;
  std::vector<Launch> launches;  // each sees what the ones before it wrote
  uint64_t workspace_bytes = 0;
  std::optional<uint8_t> byte;  // if set, the device's own byte fill does all the work
};

// What the planner needs to know about a call's buffers.
struct Placement {
  bool aligned = true;                    // all start at a multiple of 16 bytes
  uint64_t workspace_bytes = UINT64_MAX;  // a plan makes do with any amount
};

Placement placement_of(const Buffers& buffers);

// GPUs have no f64.
bool has_gpu_kernel(const Problem& problem);

// The problem must have at least one element. Throws InvalidArgument if it has no GPU kernel.
Plan make_plan(const Problem& problem, const Tuning& tuning, const Placement& placement);

}  // namespace jmo
