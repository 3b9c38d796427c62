// The CUDA runtime, which runs a plan's launches on one of XLA's streams.
#pragma once

#include "csrc/gpu/launch.h"

namespace jmo::gpu::cuda {

// Returns the newest version of CUDA that the driver supports, such as 13000. Throws if there is no
// driver.
int driver_version();

// Compiles and loads the kernels that run() will launch, so that none of that work happens while
// XLA captures a CUDA graph.
void prepare(const Planner& planner, void* stream);

// Enqueues the plan's launches on the stream, and does not wait for them.
void run(const Planner& planner, const Buffers& buffers, void* stream);

}  // namespace jmo::gpu::cuda
