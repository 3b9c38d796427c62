#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// A fiber is a stack whose execution can be suspended and resumed. It does not use swapcontext,
// which makes a system call at every switch.
class Fiber {
 public:
  Fiber();
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Abandons whatever the fiber was running. The next resume() calls `entry`, which must not
  // return.
  void reset(void (*entry)());

  void resume();   // The scheduler calls this, and it returns when the fiber suspends.
  void suspend();  // The fiber itself calls this.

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
  void* inside_ = nullptr;  // These are the saved stack pointers of the fiber and its caller.
  void* outside_ = nullptr;
};

}  // namespace emulator
