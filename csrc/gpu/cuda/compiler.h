// Compiles kernels for NVIDIA GPUs with NVRTC.
#pragma once

#include <string>
#include <vector>

#include "csrc/gpu/launch.h"

namespace jmo::gpu::cuda {

// Chooses the NVRTC library to compile with. Until this is called, the library is looked up on the
// loader's search path. Returns false, and changes nothing, if the library cannot compile for every
// sm_<architecture> in the list.
bool use_nvrtc(const std::string& path, const std::vector<int>& architectures);

// Returns the kernel's machine code for sm_<architecture>. Compiling needs no GPU.
std::string compile(const Kernel& kernel, int architecture);

}  // namespace jmo::gpu::cuda
