#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// A stack, and a place to resume on it. swapcontext would cost a system call for each switch.
class Fiber {
 public:
  Fiber();
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Abandons whatever ran here. The next resume() calls `entry`, which must not return.
  void reset(void (*entry)());

  void resume();   // from outside: returns once the fiber suspends
  void suspend();  // from inside

  bool holds(uintptr_t address) const { return address - bottom_ < kStackBytes; }

  // Visits the return address of each call that led to a frame on this stack, innermost first.
  template <class Visit>
  void walk_calls(const void* innermost, Visit visit) const {
    struct Frame {
      const Frame* caller;
      uintptr_t return_address;
    };
    auto* frame = static_cast<const Frame*>(innermost);
    for (; holds(reinterpret_cast<uintptr_t>(frame)); frame = frame->caller) {
      visit(frame->return_address);
    }
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10;
  static constexpr size_t kGuardBytes = 64 << 10;

  uintptr_t bottom_ = 0;
  uintptr_t top_ = 0;
  void* inside_ = nullptr;  // saved stack pointers
  void* outside_ = nullptr;
};

}  // namespace emulator
