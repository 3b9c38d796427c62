#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/gpu/metal/emulator/kernel.h"

namespace emulator {

// Returns the file and line of each return address that lies in the kernel.
std::string name_calls(const Kernel& kernel, const std::vector<uintptr_t>& return_addresses);

}  // namespace emulator
