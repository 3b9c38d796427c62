// Checks that a GPU's simdgroup matrices are fit for attention.
#pragma once

#include "csrc/gpu/metal/device.h"

namespace jmo::gpu::metal {

// Throws, with the reason, unless this GPU's simdgroup matrices behave as kernels/prelude/matrix.h
// assumes. The first call runs a kernel to find out.
void require_matrices(Device& device);

}  // namespace jmo::gpu::metal
