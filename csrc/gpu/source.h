// The whole text of a kernel for each compiler. Its one entry point has the kernel's name.
#pragma once

#include <string>

#include "csrc/gpu/launch.h"

namespace jmo::gpu {

std::string metal_source(const Kernel& kernel);
std::string cuda_source(const Kernel& kernel);

}  // namespace jmo::gpu
