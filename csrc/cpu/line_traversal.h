#pragma once

#include "csrc/cpu/line_kernels.h"
#include "csrc/cpu/runtime.h"

namespace jmo::cpu {

// Cuts the output into chunks for the threads, and those into pieces for the kernel.
void traverse_fill(const Problem& problem, const Buffers& buffers, FillKernel kernel,
                   const ThreadPool& pool);

// Hands whole rows to the threads.
void traverse_sample(const Problem& problem, const Buffers& buffers, SampleKernel kernel,
                     const ThreadPool& pool);

}  // namespace jmo::cpu
