#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "tests/gpu/metal/mock/buffer.h"
#include "tests/gpu/metal/mock/foundation.h"
#include "tests/gpu/metal/emulator/emulator.h"

namespace metal_mock {

// The commands run only when the host waits for them, so a host that reads a result too early sees
// stale memory.
class CommandBuffer : public Object {
 public:
  CommandBuffer() : Object(kClass) {}
  ~CommandBuffer() override;

  // The encoders call these.
  void use(Buffer* buffer);
  void add(std::function<void()> command) { commands_.push_back(std::move(command)); }
  void spoil() { error_.reset(new Error("a dispatch broke the rules")); }
  void end_encoding() { encoding_ = false; }

 private:
  enum Status : size_t { kNotEnqueued = 0, kCommitted = 2, kCompleted = 4, kError = 5 };

  template <typename Kind>
  Object* encoder();
  void commit();
  void wait();
  void execute();
  Status status();
  Error* error();

  static const Class kClass;
  Status status_ = kNotEnqueued;
  bool encoding_ = false;
  bool checked_ = false;
  std::vector<Ref<Buffer>> buffers_;
  std::vector<std::function<void()>> commands_;
  Ref<Error> error_;
};

class CommandQueue : public Object {
 public:
  CommandQueue() : Object(kClass) {}

 private:
  CommandBuffer* command_buffer();

  static const Class kClass;
};

}  // namespace metal_mock
