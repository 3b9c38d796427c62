#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tests/gpu/metal/mock/object.h"
#include "tests/gpu/metal/emulator/emulator.h"

namespace metal_mock {

// An array that the host owns.
struct HostArray {
  uint8_t* data;
  size_t bytes;
};

// Starts a call on this thread, with its arrays, if watch.cc knows them. A no-copy buffer also
// covers whatever shares their pages, which no kernel may touch.
void set_host_arrays(std::vector<HostArray> arrays);

class Buffer : public Object {
 public:
  static Buffer* allocate(size_t length, size_t options);
  static Buffer* wrap(void* pointer, size_t length, size_t options, const void* deallocator);
  static Buffer* holding(const void* bytes, size_t length);

  size_t length() { return length_; }
  bool is_no_copy() const { return storage_.empty(); }
  bool is_private() const { return &type() == &kPrivateClass; }
  bool shares_a_page_with(const Buffer& other) const;

  // What a kernel may touch when this is bound at `offset`. A private buffer is poisoned again when
  // it comes to another call, so no kernel can rely on what it held.
  emulator::Span span(size_t offset);

 private:
  struct alignas(256) Block {
    uint8_t bytes[256];
  };

  Buffer(uint8_t* data, size_t length) : Object(kClass), data_(data), length_(length) {}
  Buffer(const Class& type, size_t length);
  void* contents();

  static const Class kClass, kPrivateClass;
  std::vector<Block> storage_;
  uint8_t* data_;
  size_t length_;
  std::vector<uint8_t> written_;  // of a private buffer, which only kernels can fill
  uint64_t last_call_ = 0;        // that used it
};

}  // namespace metal_mock
