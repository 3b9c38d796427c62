// Keeps the compiled kernels of each NVIDIA GPU, and launches them.
#include "csrc/gpu/cuda/runtime.h"

#include <array>
#include <map>
#include <mutex>
#include <unordered_map>

#include "csrc/core/counters.h"
#include "csrc/gpu/cuda/compiler.h"
#include "csrc/gpu/cuda/driver.h"

namespace jmo::gpu::cuda {
namespace {

// Makes a stream's context current. XLA does not promise that it is current inside a handler.
class ContextScope {
 public:
  explicit ContextScope(void* stream) {
    driver().check(driver().stream_context(stream, &context_), "to find the stream's context");
    driver().check(driver().push_context(context_), "to enter the stream's context");
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() { driver().pop_context(&context_); }

  void* context() const { return context_; }

 private:
  void* context_ = nullptr;
};

// One GPU and the kernels that are loaded on it. The GPU's context must be current.
class Device {
 public:
  static Device& get(const ContextScope& scope) {
    static std::mutex mutex;
    static auto* devices = new std::map<void*, Device>;
    std::lock_guard lock(mutex);
    return (*devices)[scope.context()];
  }

  Device()
      : architecture_(attribute(Driver::kComputeMajor) * 10 + attribute(Driver::kComputeMinor)),
        shared_bytes_(attribute(Driver::kSharedBytesOptIn)) {}

  Limits limits() const {
    return {1024, static_cast<uint64_t>(shared_bytes_), architecture_ == 90};
  }

  void* function(const Kernel& kernel) {
    std::unique_lock table(mutex_);
    Loaded& entry = loaded_[kernel.key()];
    table.unlock();

    // Each kernel has its own lock, so only the callers that need this kernel wait while it
    // compiles.
    std::lock_guard lock(entry.mutex);
    if (!entry.function) entry.function = load(kernel.name, compile(kernel, architecture_));
    return entry.function;
  }

 private:
  struct Loaded {
    std::mutex mutex;
    void* function = nullptr;
  };

  static int attribute(int which) {
    int device = 0;
    int value = 0;
    driver().check(driver().context_device(&device), "to find the device");
    driver().check(driver().device_attribute(&value, which, device), "to query the device");
    return value;
  }

  void* load(const std::string& name, const std::string& cubin) const {
    count("cuda", "compile");
    const Driver& api = driver();
    void* module = nullptr;
    void* function = nullptr;
    api.check(api.load_module(&module, cubin.data()), "to load a kernel");
    api.check(api.module_function(&function, module, name.c_str()), "to find a kernel");
    api.check(
        api.set_function_attribute(function, Driver::kFunctionDynamicSharedBytes, shared_bytes_),
        "to grant shared memory");
    return function;
  }

  const int architecture_;
  const int shared_bytes_;
  std::mutex mutex_;
  std::unordered_map<std::string, Loaded> loaded_;
};

}  // namespace

int driver_version() {
  int version = 0;
  driver().check(driver().version(&version), "to report its version");
  return version;
}

void prepare(const Planner& planner, void* stream) {
  const ContextScope scope(stream);
  Device& device = Device::get(scope);
  for (const Launch& launch : planner(device.limits()).launches) device.function(launch.kernel);
}

void run(const Planner& planner, const Buffers& buffers, void* stream) {
  const ContextScope scope(stream);
  Device& device = Device::get(scope);
  Plan plan = planner(device.limits());
  std::array<void*, kMaxBuffers> pointers{};
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto [use, data, bytes] = buffers[i];
    pointers.at(i) = data;
    if (plan.byte && use == Buffer::kResult) {
      driver().check(driver().fill_bytes(data, *plan.byte, bytes, stream), "to fill memory");
    }
  }
  for (Launch& launch : plan.launches) {
    void* arguments[] = {launch.constants.data(), pointers.data()};
    driver().check(
        driver().launch(device.function(launch.kernel), launch.groups, 1, 1, launch.kernel.threads,
                        1, 1, launch.shared_bytes, stream, arguments, nullptr),
        "to launch a kernel");
  }
  count("cuda", plan.strategy);
}

}  // namespace jmo::gpu::cuda
