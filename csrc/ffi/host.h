#pragma once

#include "csrc/ffi/work.h"

namespace jmo {

// Sets the size, as metal_sizes.h measures it, from which a call whose implementation is "auto"
// tries Metal. Until then, no such call does.
void set_metal_size(Op op, uint64_t least);

// Runs a call on JAX's CPU platform. If its implementation is "auto" and Metal fails, the CPU
// kernels take it.
void run_on_host(const Work& work, const cpu::ThreadPool& pool);

}  // namespace jmo
