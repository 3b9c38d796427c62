#include "tests/gpu/metal/emulator/fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

// This function, in fiber_switch.S, saves the callee-saved registers and the stack pointer, and
// then loads those of another fiber.
extern "C" void emulator_switch(void** save, void* load);

namespace emulator {
namespace {

// These give the size of the frame that emulator_switch pops, and the place of its return address.
#if defined(__x86_64__)
constexpr size_t kFrameWords = 8, kReturnWord = 6;
#elif defined(__aarch64__)
constexpr size_t kFrameWords = 20, kReturnWord = 1;
#endif

}  // namespace

Fiber::Fiber() {
  void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping, kGuardBytes, PROT_NONE)) throw std::bad_alloc();
  bottom_ = reinterpret_cast<uintptr_t>(mapping) + kGuardBytes;
  // The stacks are staggered. If all began at the same offset in a page, they would compete for the
  // same few cache sets.
  top_ = bottom_ + kStackBytes - bottom_ / (kGuardBytes + kStackBytes) % 64 * 832;
}

Fiber::~Fiber() {
  munmap(reinterpret_cast<void*>(bottom_ - kGuardBytes), kGuardBytes + kStackBytes);
}

void Fiber::reset(void (*entry)()) {
  auto* frame = reinterpret_cast<uintptr_t*>(top_) - kFrameWords;
  std::fill_n(frame, kFrameWords, 0);
  frame[kReturnWord] = reinterpret_cast<uintptr_t>(entry);
  inside_ = frame;
}

void Fiber::resume() { emulator_switch(&outside_, inside_); }

void Fiber::suspend() { emulator_switch(&inside_, outside_); }

}  // namespace emulator
