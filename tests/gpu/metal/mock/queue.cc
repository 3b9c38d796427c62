#include "tests/gpu/metal/mock/queue.h"

#include "tests/gpu/metal/mock/blit.h"
#include "tests/gpu/metal/mock/control.h"
#include "tests/gpu/metal/mock/encoder.h"

namespace metal_mock {

const Class CommandQueue::kClass = {"MTLCommandQueue",
                                    {method<&CommandQueue::command_buffer>("commandBuffer")}};

CommandBuffer* CommandQueue::command_buffer() {
  return settings().fail_command_buffer ? nullptr : autoreleased(new CommandBuffer);
}

template <typename Kind>
Object* CommandBuffer::encoder() {
  if (!require(status_ == kNotEnqueued, "an encoder is made after commit") ||
      !require(!encoding_, "an encoder is made while another is open")) {
    return nullptr;
  }
  encoding_ = true;
  return autoreleased(new Kind(this));
}

const Class CommandBuffer::kClass = {
    "MTLCommandBuffer",
    {method<&CommandBuffer::encoder<Encoder>>("computeCommandEncoder"),
     method<&CommandBuffer::encoder<BlitEncoder>>("blitCommandEncoder"),
     method<&CommandBuffer::commit>("commit"), method<&CommandBuffer::wait>("waitUntilCompleted"),
     method<&CommandBuffer::status>("status"), method<&CommandBuffer::error>("error")}};

CommandBuffer::~CommandBuffer() {
  require(status_ != kCommitted, "nothing waits for a committed command buffer");
  require(status_ < kCompleted || checked_, "nothing checks a command buffer's status");
}

// Metal tracks hazards for each buffer, so it cannot order accesses to one page through two
// buffers.
void CommandBuffer::use(Buffer* buffer) {
  for (const Ref<Buffer>& other : buffers_) {
    if (other.get() == buffer) return;
    require(!buffer->shares_a_page_with(*other), "two no-copy buffers share a page");
  }
  buffers_.push_back(retained(buffer));
}

void CommandBuffer::commit() {
  require(!encoding_, "a command buffer is committed with an encoder open");
  if (require(status_ == kNotEnqueued, "a command buffer is committed twice")) status_ = kCommitted;
}

void CommandBuffer::wait() {
  require(status_ != kNotEnqueued, "a wait on a command buffer that is not committed never ends");
  if (status_ != kCommitted) return;
  if (settings().fail_execution) error_.reset(new Error("injected GPU failure"));
  if (settings().watchdog && commands_.size() > settings().watchdog) {
    error_.reset(new Error("the watchdog ended it"));
  }
  if (!error_) execute();
  status_ = error_ ? kError : kCompleted;
}

void CommandBuffer::execute() {
  try {
    for (const auto& command : commands_) command();
  } catch (const emulator::Fault& fault) {
    violation(fault.what());
    error_.reset(new Error(fault.what()));
  }
}

CommandBuffer::Status CommandBuffer::status() {
  checked_ = status_ >= kCompleted;
  return status_;
}

Error* CommandBuffer::error() { return status() == kError ? error_.get() : nullptr; }

}  // namespace metal_mock
