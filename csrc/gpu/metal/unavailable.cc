// Stands in for the Metal runtime on every platform but Apple silicon.

#include <stdexcept>

#include "csrc/gpu/metal/runtime.h"

namespace jmo::gpu::metal {
namespace {

constexpr const char* kReason = "Metal needs macOS on Apple silicon, and an arm64 Python";

}  // namespace

bool is_built() { return false; }
std::string device_name() { throw std::runtime_error(kReason); }
void run(const Planner&, const Buffers&) { throw std::runtime_error(kReason); }

}  // namespace jmo::gpu::metal
