// Wraps run_on_host. CMakeLists.txt makes the FFI handlers call this wrapper instead. It tells the
// mock two things that Metal's API does not: where a call's arrays end, and when the call is over.

#include <algorithm>
#include <cstring>
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "csrc/ffi/host.h"
#include "tests/gpu/metal/mock/buffer.h"
#include "tests/gpu/metal/mock/control.h"

namespace jmo {
namespace {

using namespace metal_mock;

std::vector<HostArray> arrays_of(const gpu::Buffers& buffers) {
  std::vector<HostArray> arrays;
  for (const gpu::Buffer& buffer : buffers) {
    if (buffer.bytes) arrays.push_back({static_cast<uint8_t*>(buffer.data), buffer.bytes});
  }
  return arrays;
}

// XLA reuses memory, so a result that the kernel never writes could still hold the right answer
// from an earlier call.
void poison_results(const gpu::Buffers& buffers) {
  for (const gpu::Buffer& result : buffers) {
    const bool in_place =
        std::any_of(buffers.begin(), buffers.end(), [&](const gpu::Buffer& other) {
          return other.use == gpu::Buffer::kOperand && other.data == result.data;
        });
    if (result.use == gpu::Buffer::kResult && result.bytes && !in_place) {
      std::memset(result.data, emulator::kPoison, result.bytes);
    }
  }
}

void check_for_leaks(uint64_t first_object) {
  for (const Object* object : Object::made_here_since(first_object)) {
    const std::string name = object->type().name;
    require(name == "MTLDevice" || name == "MTLCommandQueue" || name == "MTLComputePipelineState" ||
                name == "private MTLBuffer",
            name + " outlives its call");
  }
}

}  // namespace

void watched_run_on_host(const Work& work, const cpu::ThreadPool& pool) {
  const uint64_t first_object = Object::next_number();
  take_thread_violations();
  poison_results(work.buffers());
  set_host_arrays(arrays_of(work.buffers()));
  std::exception_ptr failure;
  try {
    run_on_host(work, pool);
  } catch (...) {
    failure = std::current_exception();
  }
  set_host_arrays({});
  check_for_leaks(first_object);

  // The violations are thrown from here because run_on_host would catch them and fall back to the
  // CPU.
  std::string report;
  for (const std::string& violation : take_thread_violations()) report += "\n" + violation;
  if (!report.empty()) throw std::logic_error("the Metal mock found:" + report);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace jmo
