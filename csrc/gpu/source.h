// Builds the complete source text of a kernel, for Apple's compiler or for NVRTC. The text has one
// entry point, which has the kernel's name.
#pragma once

#include <string>

#include "csrc/gpu/launch.h"

namespace jmo::gpu {

std::string metal_source(const Kernel& kernel);
std::string cuda_source(const Kernel& kernel);

}  // namespace jmo::gpu
