#pragma once

#include "csrc/gpu/launch.h"

namespace jmo::gpu::cuda {

// The newest CUDA that the driver runs, such as 13000. Throws if there is no driver.
int driver_version();

// Compiles and loads what run() will launch, so that none of it happens during graph capture.
void prepare(const Planner& planner, void* stream);

// Enqueues the launches.
void run(const Planner& planner, const Buffers& buffers, void* stream);

}  // namespace jmo::gpu::cuda
