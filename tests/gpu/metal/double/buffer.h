#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tests/gpu/metal/double/object.h"
#include "tests/gpu/metal/emulator/emulator.h"

namespace metal_double {

// An array that the host owns.
struct HostArray {
  uint8_t* data;
  size_t bytes;
};

// The arrays of the call that this thread is making, if watch.cc knows them. A no-copy buffer also
// covers whatever shares their pages, which no kernel may touch.
void set_host_arrays(std::vector<HostArray> arrays);

class Buffer : public Object {
 public:
  static Buffer* allocate(size_t length, size_t options);
  static Buffer* wrap(void* pointer, size_t length, size_t options, const void* deallocator);
  static Buffer* holding(const void* bytes, size_t length);

  size_t length() { return length_; }
  bool is_no_copy() const { return storage_.empty(); }
  bool shares_a_page_with(const Buffer& other) const;

  // What a kernel may touch when this is bound at `offset`.
  emulator::Span span(size_t offset);

 private:
  struct alignas(256) Block {
    uint8_t bytes[256];
  };

  Buffer(uint8_t* data, size_t length) : Object(kClass), data_(data), length_(length) {}
  explicit Buffer(size_t length);
  void* contents();

  static const Class kClass;
  std::vector<Block> storage_;
  uint8_t* data_;
  size_t length_;
  std::vector<uint8_t> written_;  // of a private buffer, which only kernels can fill
};

}  // namespace metal_double
