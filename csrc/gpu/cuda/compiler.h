#pragma once

#include <string>
#include <vector>

#include "csrc/gpu/launch.h"

namespace jmo::gpu::cuda {

// Names the NVRTC library to compile with. Until then, the loader's search path is tried. Returns
// false, and changes nothing, if it cannot compile for each sm_<architecture>.
bool use_nvrtc(const std::string& path, const std::vector<int>& architectures);

// Machine code for sm_<architecture>. It needs no GPU.
std::string compile(const Kernel& kernel, int architecture);

}  // namespace jmo::gpu::cuda
