// Finds the Mac's GPU, compiles kernels for it, and submits command buffers.
#include "csrc/gpu/metal/device.h"

#include <unistd.h>

#include <stdexcept>

#include "csrc/core/counters.h"
#include "csrc/gpu/source.h"

namespace jmo::gpu::metal {
namespace {

NS::String* ns_string(const std::string& text) {
  return NS::String::string(text.c_str(), NS::UTF8StringEncoding);
}

// The default device can be nil if there is no window server, as over SSH. The list of all devices
// still works there.
NS::SharedPtr<MTL::Device> find_device() {
  if (MTL::Device* device = MTL::CreateSystemDefaultDevice()) return NS::TransferPtr(device);
  const auto all = NS::TransferPtr(MTL::CopyAllDevices());
  if (!all || all->count() == 0) throw std::runtime_error("this Mac offers no Metal device");
  return NS::RetainPtr(all->object<MTL::Device>(0));
}

// Turns off fast math, which is Metal's default and leaves NaN and infinity undefined.
NS::SharedPtr<MTL::CompileOptions> compile_options() {
  auto options = NS::TransferPtr(MTL::CompileOptions::alloc()->init());
  options->setLanguageVersion(MTL::LanguageVersion3_1);
  if (NS::ProcessInfo::processInfo()->isOperatingSystemAtLeastVersion({15, 0, 0})) {
    options->setMathMode(MTL::MathModeSafe);
    options->setMathFloatingPointFunctions(MTL::MathFloatingPointFunctionsPrecise);
  } else {
    options->setFastMathEnabled(false);
  }
  return options;
}

std::string describe(const NS::Error* error) {
  const char* text = error ? error->localizedDescription()->utf8String() : nullptr;
  return text ? text : "Metal gave no reason";
}

template <typename Object>
Object* created(Object* object) {
  if (!object) throw std::runtime_error("Metal could not create a command buffer");
  return object;
}

template <typename Encoder>
void submit(MTL::CommandBuffer* commands, Encoder* encoder,
            const std::function<void(Encoder*)>& encode) {
  encode(created(encoder));
  encoder->endEncoding();
  commands->commit();
  commands->waitUntilCompleted();
  if (commands->status() != MTL::CommandBufferStatusCompleted) {
    throw std::runtime_error("a Metal command buffer failed: " + describe(commands->error()) +
                             ". If macOS stopped it for a timeout or for impacting interactivity, "
                             "start Python with AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1");
  }
}

}  // namespace

Device& Device::get() {
  static const pid_t owner = getpid();
  if (getpid() != owner) {
    throw std::runtime_error("Metal cannot be used after fork(); start workers with \"spawn\"");
  }
  // The device is never destroyed, because XLA's threads may still run a handler while the process
  // exits.
  static auto* instance = new Device;
  return *instance;
}

Device::Device() : device_(find_device()), queue_(NS::TransferPtr(device_->newCommandQueue())) {
  if (!queue_) throw std::runtime_error("Metal could not create a command queue");
}

NS::SharedPtr<MTL::Buffer> Device::allocate(size_t bytes, MTL::ResourceOptions storage) const {
  const std::string size = std::to_string(bytes) + " bytes";
  if (bytes > device_->maxBufferLength()) {
    throw std::runtime_error("an array of " + size + " exceeds this GPU's maxBufferLength of " +
                             std::to_string(device_->maxBufferLength()));
  }
  auto buffer = NS::TransferPtr(device_->newBuffer(bytes, storage));
  if (!buffer) throw std::runtime_error("Metal could not allocate " + size);
  return buffer;
}

void Device::compute(const std::function<void(MTL::ComputeCommandEncoder*)>& encode) const {
  MTL::CommandBuffer* commands = created(queue_->commandBuffer());
  submit(commands, commands->computeCommandEncoder(), encode);
}

void Device::blit(const std::function<void(MTL::BlitCommandEncoder*)>& encode) const {
  MTL::CommandBuffer* commands = created(queue_->commandBuffer());
  submit(commands, commands->blitCommandEncoder(), encode);
}

MTL::ComputePipelineState* Device::pipeline(const Kernel& kernel) {
  std::unique_lock table(mutex_);
  Compiled& entry = compiled_[kernel.key()];
  table.unlock();

  // Each kernel has its own lock, so only the callers that need this kernel wait while it compiles.
  std::lock_guard lock(entry.mutex);
  if (!entry.pipeline && entry.attempts_left > 0) {
    --entry.attempts_left;
    try {
      entry.pipeline = compile(kernel);
    } catch (const std::runtime_error& failure) {
      entry.error = failure.what();
    }
  }
  if (!entry.pipeline) throw std::runtime_error(entry.error);
  return entry.pipeline.get();
}

NS::SharedPtr<MTL::ComputePipelineState> Device::compile(const Kernel& kernel) const {
  count("metal", "compile");
  const auto fail = [&](const std::string& why) {
    return std::runtime_error("Metal could not compile " + kernel.name + ": " + why);
  };

  // Metal also sets the error for mere warnings, so only a null result means failure.
  NS::Error* error = nullptr;
  const auto library = NS::TransferPtr(
      device_->newLibrary(ns_string(metal_source(kernel)), compile_options().get(), &error));
  if (!library) throw fail(describe(error));

  const auto function = NS::TransferPtr(library->newFunction(ns_string(kernel.name)));
  if (!function) throw fail("the library lacks the function");

  error = nullptr;
  auto pipeline = NS::TransferPtr(device_->newComputePipelineState(function.get(), &error));
  if (!pipeline) throw fail(describe(error));
  if (pipeline->threadExecutionWidth() != 32) {
    throw fail("the kernels need SIMD groups of 32 threads, and this GPU's have " +
               std::to_string(pipeline->threadExecutionWidth()));
  }
  return pipeline;
}

}  // namespace jmo::gpu::metal
