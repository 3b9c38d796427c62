#include "tests/gpu/metal/mock/blit.h"

#include <cstring>

#include "tests/gpu/metal/mock/control.h"

namespace metal_mock {

const Class BlitEncoder::kClass = {"MTLBlitCommandEncoder",
                                   {method<&BlitEncoder::fill>("fillBuffer:range:value:"),
                                    method<&BlitEncoder::end>("endEncoding")}};

BlitEncoder::~BlitEncoder() { require(!commands_, "a blit encoder is released while open"); }

void BlitEncoder::fill(Buffer* buffer, Range range, uint8_t byte) {
  if (!require(commands_ != nullptr, "a blit comes after endEncoding")) return;
  const size_t end = range.location + range.length;
  if (!require(is_live(buffer), "a buffer is nil or deallocated") ||
      !require(range.length > 0 && end <= buffer->length(),
               "a fill is empty or beyond its buffer") ||
      !require(range.location % 4 == 0 && end % 4 == 0, "a fill's range is no multiple of 4") ||
      !require(end <= UINT32_MAX, "a fill passes 4 GiB, where blits have failed") ||
      !require(range.length <= buffer->span(range.location).size, "a fill overruns its array")) {
    return commands_->spoil();
  }
  commands_->use(buffer);
  commands_->add([data = buffer->span(range.location).data, range, byte] {
    std::memset(data, byte, range.length);
  });
}

void BlitEncoder::end() {
  if (require(commands_ != nullptr, "a blit encoder is ended twice")) commands_->end_encoding();
  commands_.reset();
}

}  // namespace metal_mock
