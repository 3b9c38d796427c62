#pragma once

#include "csrc/ffi/work.h"

namespace jmo {

// Whether a call on JAX's CPU platform goes to Metal, if Metal works.
bool tries_metal(const Work& work);

// Runs a call on JAX's CPU platform, where a Mac can choose between Metal and the CPU kernels.
void run_on_host(const Work& work, const cpu::ThreadPool& pool);

}  // namespace jmo
