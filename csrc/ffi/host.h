#pragma once

#include "csrc/cpu/runtime.h"
#include "csrc/ffi/call.h"

namespace jmo {

// Whether a call on JAX's CPU platform goes to Metal, if Metal works.
bool tries_metal(std::string_view implementation, const Problem& problem);

// Runs a call on JAX's CPU platform, where a Mac can choose between Metal and the CPU kernels.
void run_on_host(const Call& call, const cpu::ThreadPool& pool);

}  // namespace jmo
