// The Metal runtime, which runs a plan's launches on arrays in the CPU's memory.
#pragma once

#include <string>

#include "csrc/gpu/launch.h"

namespace jmo::gpu::metal {

// Returns whether this build includes the Metal runtime. This does not start Metal.
bool is_built();

// Returns the GPU's name, and starts Metal if need be. Throws, with the reason, if there is no GPU.
std::string device_name();

// Runs the plan's launches and waits for them, and throws on any failure. The runtime aligns every
// buffer to 16 bytes, and allocates the workspace that the plan asks for.
void run(const Planner& planner, const Buffers& buffers);

}  // namespace jmo::gpu::metal
