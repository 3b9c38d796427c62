#pragma once

#include <string>

#include "csrc/gpu/launch.h"

namespace jmo::gpu::metal {

// Whether this build has the Metal runtime at all. It does not start Metal.
bool is_built();

// Starts Metal if need be, and names the device. Throws if there is none, saying why.
std::string device_name();

// Runs the launches and waits for them. Throws on any failure. It aligns every buffer to 16 bytes,
// and allocates the workspace that the plan asks for.
void run(const Planner& planner, const Buffers& buffers);

}  // namespace jmo::gpu::metal
