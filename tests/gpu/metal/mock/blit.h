#pragma once

#include <cstddef>
#include <cstdint>

#include "tests/gpu/metal/mock/buffer.h"
#include "tests/gpu/metal/mock/queue.h"

namespace metal_mock {

// A blit encoder. It can only fill a buffer, because the runtime needs nothing else from it.
class BlitEncoder : public Object {
 public:
  explicit BlitEncoder(CommandBuffer* commands) : Object(kClass), commands_(retained(commands)) {}
  ~BlitEncoder() override;

 private:
  struct Range {
    size_t location, length;
  };

  void fill(Buffer* buffer, Range range, uint8_t byte);
  void end();

  static const Class kClass;
  Ref<CommandBuffer> commands_;  // This is null once encoding has ended.
};

}  // namespace metal_mock
