#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tests/gpu/metal/mock/object.h"
#include "tests/gpu/metal/emulator/emulator.h"

namespace metal_mock {

// An array in memory that XLA owns.
struct HostArray {
  uint8_t* data;
  size_t bytes;
};

// Starts a new call on this thread, and records where its arrays lie. A no-copy buffer covers whole
// pages, so the mock needs these bounds to catch a kernel that touches the rest of a page. With an
// empty list, a kernel may touch the whole buffer.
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

  // Returns the memory that a kernel may touch when the buffer is bound at `offset`. A private
  // buffer is poisoned again when a new call uses it, so that no kernel can rely on its old
  // contents.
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
  std::vector<uint8_t> written_;  // A private buffer has a flag for each byte that a kernel wrote.
  uint64_t last_call_ = 0;        // This is the last call that used the buffer.
};

}  // namespace metal_mock
