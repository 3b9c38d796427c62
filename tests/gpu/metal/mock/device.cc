// The device, and the functions of the Metal framework that find it.

#include <vector>

#include "tests/gpu/metal/mock/buffer.h"
#include "tests/gpu/metal/mock/control.h"
#include "tests/gpu/metal/mock/encoder.h"
#include "tests/gpu/metal/mock/library.h"
#include "tests/gpu/metal/mock/queue.h"

namespace metal_mock {
namespace {

class Device : public Object {
 public:
  Device() : Object(kClass) {}

 private:
  String* name() { return autoreleased(new String("Metal mock")); }
  size_t max_buffer_length() { return settings().max_buffer_length; }
  size_t max_threadgroup_length() { return kThreadgroupBytes; }

  CommandQueue* new_queue() { return settings().fail_queue ? nullptr : new CommandQueue; }
  Buffer* new_buffer(size_t length, size_t options) { return Buffer::allocate(length, options); }

  Buffer* new_no_copy(void* pointer, size_t length, size_t options, const void* deallocator) {
    return Buffer::wrap(pointer, length, options, deallocator);
  }

  Library* new_library(String* source, CompileOptions* options, Error** error) {
    return Library::create(source, options, error);
  }

  Pipeline* new_pipeline(Function* function, Error** error) {
    return Pipeline::create(function, error);
  }

  static const Class kClass;
};

const Class Device::kClass = {
    "MTLDevice",
    {method<&Device::name>("name"), method<&Device::max_buffer_length>("maxBufferLength"),
     method<&Device::max_threadgroup_length>("maxThreadgroupMemoryLength"),
     method<&Device::new_queue>("newCommandQueue"),
     method<&Device::new_buffer>("newBufferWithLength:options:"),
     method<&Device::new_no_copy>("newBufferWithBytesNoCopy:length:options:deallocator:"),
     method<&Device::new_library>("newLibraryWithSource:options:error:"),
     method<&Device::new_pipeline>("newComputePipelineStateWithFunction:error:")}};

}  // namespace

extern "C" {

Object* MTLCreateSystemDefaultDevice() { return settings().default_device ? new Device : nullptr; }

Array* MTLCopyAllDevices() {
  std::vector<Ref<Object>> devices;
  if (settings().listed_device) devices.emplace_back(new Device);
  return new Array(std::move(devices));
}

}  // extern "C"

}  // namespace metal_mock
