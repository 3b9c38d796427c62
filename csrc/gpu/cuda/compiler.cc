// Loads NVRTC at run time, and compiles kernels with it.
#include "csrc/gpu/cuda/compiler.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <mutex>

#include "csrc/gpu/cuda/library.h"
#include "csrc/gpu/source.h"

namespace jmo::gpu::cuda {
namespace {

struct Nvrtc {
  Library library;
  const char* (*error_string)(int) = library["nvrtcGetErrorString"];
  int (*create)(void**, const char* source, const char* name, int headers, const char* const*,
                const char* const*) = library["nvrtcCreateProgram"];
  int (*destroy)(void**) = library["nvrtcDestroyProgram"];
  int (*compile)(void*, int, const char* const*) = library["nvrtcCompileProgram"];
  int (*log_size)(void*, size_t*) = library["nvrtcGetProgramLogSize"];
  int (*log)(void*, char*) = library["nvrtcGetProgramLog"];
  int (*cubin_size)(void*, size_t*) = library["nvrtcGetCUBINSize"];
  int (*cubin)(void*, char*) = library["nvrtcGetCUBIN"];
  int (*architecture_count)(int*) = library["nvrtcGetNumSupportedArchs"];
  int (*architectures)(int*) = library["nvrtcGetSupportedArchs"];

  void check(int status) const {
    if (status != 0) throw std::runtime_error(std::string("NVRTC failed: ") + error_string(status));
  }

  std::string read(void* program, int (*size_of)(void*, size_t*), int (*get)(void*, char*)) const {
    size_t size = 0;
    check(size_of(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  }
};

std::mutex loaded_mutex;
const Nvrtc* loaded = nullptr;

const Nvrtc& nvrtc() {
  std::lock_guard lock(loaded_mutex);
  if (!loaded) loaded = new Nvrtc{Library("libnvrtc.so")};
  return *loaded;
}

}  // namespace

bool use_nvrtc(const std::string& path, const std::vector<int>& architectures) {
  const Nvrtc api{Library(path)};
  int count = 0;
  api.check(api.architecture_count(&count));
  std::vector<int> known(count);
  api.check(api.architectures(known.data()));
  for (const int architecture : architectures) {
    if (std::find(known.begin(), known.end(), architecture) == known.end()) return false;
  }
  std::lock_guard lock(loaded_mutex);
  loaded = new Nvrtc(api);
  return true;
}

std::string compile(const Kernel& kernel, int architecture) {
  const Nvrtc& api = nvrtc();
  void* program = nullptr;
  api.check(api.create(&program, cuda_source(kernel).c_str(), "kernel.metal", 0, nullptr, nullptr));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, api.destroy);

  // The suffix allows the instructions that Hopper alone has.
  const std::string target =
      "--gpu-architecture=sm_" + std::to_string(architecture) + (architecture == 90 ? "a" : "");
  // Subnormal f32 values are flushed to zero, as on Apple's GPUs. That also makes exp2 a single
  // instruction.
  const char* options[] = {target.c_str(), "--std=c++17", "--ftz=true",
                           "--device-as-default-execution-space"};
  if (api.compile(program, std::size(options), options) != 0) {
    throw std::runtime_error("NVRTC could not compile " + kernel.name + ":\n" +
                             api.read(program, api.log_size, api.log).c_str());
  }
  return api.read(program, api.cubin_size, api.cubin);
}

}  // namespace jmo::gpu::cuda
