#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "tests/gpu/metal/emulator/emulator.h"
#include "tests/gpu/metal/emulator/fiber.h"
#include "tests/gpu/metal/emulator/matrix.h"
#include "tests/gpu/metal/emulator/memory.h"

namespace emulator {

// Runs one dispatch. Each thread is a fiber that runs until it waits for others or ends.
class Scheduler {
 public:
  // The hooks reach the running scheduler through this pointer.
  static inline Scheduler* current = nullptr;

  explicit Scheduler(const Dispatch& dispatch);

  // Runs every group, and throws Fault at the first finding.
  void run();

  // The kernel calls the remaining public functions, through hooks.cc.

  void access(Access access, const void* pointer, size_t size) {
    burn_fuel();
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    if (!thread_->fiber.holds(address)) access_shared(access, address, size);
  }

  void barrier(uint32_t flags);

  // Waits for the other lanes, and returns the words of all. Every lane must pass the same
  // `uniform`.
  const std::array<uint32_t, kLanes>& exchange(uint32_t word, uint32_t uniform);

  // Waits for the other lanes, and returns this lane's elements of the result.
  LanePair multiply_add(const LaneProduct& share);

  uint32_t lane() const { return thread_->index % kLanes; }
  MatrixLayout matrix_layout() const { return dispatch_.matrix_layout; }

  [[noreturn]] void fail(const std::string& fault);

 private:
  enum class State { kAtExchange, kAtProduct, kAtBarrier, kEnded, kFailed };

  struct Thread {
    Fiber fiber;
    uint16_t index = 0;
    State state = State::kEnded;
    const void* frame = nullptr;  // The thread waits in this stack frame.
    uint64_t site = 0;            // This is a hash of the calls that led to that frame.
    // Threads that wait together must agree on this value, which is a matrix's address, a shuffle's
    // mask or a barrier's flags.
    uint32_t uniform = 0;
    uint32_t word = 0;

    bool waits_for_lanes() const {
      return state == State::kAtExchange || state == State::kAtProduct;
    }
  };

  static std::vector<Thread>& threads();
  static void thread_main();

  void run_group();
  void run_simdgroup(Thread* lanes);
  void check_together(const Thread& a, const Thread& b) const;
  Word argument(unsigned parameter) const;
  void access_shared(Access access, uintptr_t address, size_t size);
  void wait(State state, uint32_t uniform);
  std::string locate(const Thread& thread) const;

  void burn_fuel() {
    if (--fuel_ == 0) fail("the group does not end");
  }

  const Dispatch& dispatch_;
  Memory memory_;
  std::minstd_rand random_;
  uint32_t group_ = 0;
  Thread* thread_ = nullptr;
  std::array<uint32_t, kLanes> exchanged_{};
  std::array<LaneProduct, kLanes> product_{};
  uint64_t fuel_ = 0;
  std::string fault_;
};

}  // namespace emulator
