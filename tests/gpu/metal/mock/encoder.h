#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "tests/gpu/metal/mock/buffer.h"
#include "tests/gpu/metal/mock/library.h"
#include "tests/gpu/metal/mock/queue.h"

namespace metal_mock {

inline constexpr size_t kThreadgroupBytes = 32 << 10;

// A serial compute encoder. It makes the checks that Metal's validation layer makes.
class Encoder : public Object {
 public:
  explicit Encoder(CommandBuffer* commands) : Object(kClass), commands_(retained(commands)) {}
  ~Encoder() override;

 private:
  static constexpr size_t kSlots = 31;

  struct Size {
    size_t width, height, depth;
  };

  struct Binding {
    Ref<Buffer> buffer;
    size_t offset = 0;
  };

  void set_pipeline(Pipeline* pipeline);
  void set_buffer(Buffer* buffer, size_t offset, size_t index);
  void set_bytes(const void* bytes, size_t length, size_t index);
  void set_threadgroup_length(size_t length, size_t index);
  void dispatch(Size groups, Size threads);
  void end();

  bool is_open() const;
  bool can_set(size_t index) const;
  bool is_valid_grid(Size groups, Size threads) const;
  std::optional<emulator::Span> span_for(const emulator::Parameter& parameter) const;

  static const Class kClass;
  Ref<CommandBuffer> commands_;  // This is null once encoding has ended.
  Ref<Pipeline> pipeline_;
  std::array<Binding, kSlots> bindings_;
  std::array<size_t, kSlots> threadgroup_lengths_{};
};

}  // namespace metal_mock
