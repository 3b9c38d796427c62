// Runs kernels/prelude/matrix_probe.metal, and checks its results.
#include "csrc/gpu/metal/matrices.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <stdexcept>
#include <string>

namespace jmo::gpu::metal {
namespace {

// This struct must match the one in kernels/prelude/matrix_probe.metal.
struct Probe {
  float known[16 * 16];
  float loaded[8 * 8];
  float product[16 * 16];
};

Probe run_probe(Device& device) {
  MTL::ComputePipelineState* pipeline =
      device.pipeline({"kernels/prelude/matrix_probe.metal", "matrix_probe", "", 32, 0});
  const auto buffer = device.allocate(sizeof(Probe), MTL::ResourceStorageModeShared);
  Probe& probe = *static_cast<Probe*>(buffer->contents());
  probe = {};
  std::iota(std::begin(probe.known), std::end(probe.known), 1.f);
  device.compute([&](MTL::ComputeCommandEncoder* encoder) {
    encoder->setComputePipelineState(pipeline);
    encoder->setBuffer(buffer.get(), 0, 0);
    encoder->dispatchThreadgroups(MTL::Size(1, 1, 1), MTL::Size(32, 1, 1));
  });
  return probe;
}

// Describes what is wrong with the probe's results, or returns null if they are right. The numbers
// are small integers, so their sums are exact in any order.
const char* fault_in(const Probe& probe) {
  if (!std::equal(std::begin(probe.loaded), std::end(probe.loaded), probe.known)) {
    return "this GPU lays them out in a way that the kernels do not know";
  }
  for (int i = 0; i < 16 * 16; ++i) {
    float sum = probe.known[i];
    for (int k = 0; k < 16; ++k) sum += probe.known[i / 16 * 16 + k] * probe.known[16 * k + i % 16];
    if (probe.product[i] != sum) return "this GPU multiplies them wrongly";
  }
  return nullptr;
}

}  // namespace

void require_matrices(Device& device) {
  try {
    // If the probe itself throws, `fault` stays uninitialised, and the next call runs the probe
    // again.
    static const char* const fault = fault_in(run_probe(device));
    if (fault) throw std::runtime_error(fault);
  } catch (const std::runtime_error& failure) {
    throw std::runtime_error(
        std::string("Metal has no attention without simdgroup matrices that pass its probe: ") +
        failure.what());
  }
}

}  // namespace jmo::gpu::metal
