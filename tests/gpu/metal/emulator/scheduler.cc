#include "tests/gpu/metal/emulator/scheduler.h"

#include <algorithm>
#include <cfenv>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <string_view>

namespace emulator {
namespace {

// Metal may flush subnormal floats to zero (section 8.1 of the MSL specification). The emulator
// always does, so that no kernel can rely on them.
class FlushToZero {
 public:
  FlushToZero() {
    std::fegetenv(&saved_);
    std::fenv_t flushing = saved_;
#if defined(__x86_64__)
    flushing.__mxcsr |= 0x8040;  // These are the FTZ and DAZ bits.
#else
    flushing.__fpcr |= 1 << 24;  // This is the FZ bit.
#endif
    std::fesetenv(&flushing);
  }
  ~FlushToZero() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

std::vector<uint32_t> shuffled(uint32_t count, std::minstd_rand& random) {
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  return order;
}

}  // namespace

void run(const Dispatch& dispatch) {
  static std::mutex gpu;
  const std::lock_guard lock(gpu);
  const FlushToZero flush;
  Scheduler scheduler(dispatch);
  Scheduler::current = &scheduler;
  scheduler.run();
}

Scheduler::Scheduler(const Dispatch& dispatch)
    : dispatch_(dispatch), memory_(dispatch), random_(dispatch.seed * 0x9e3779b97f4a7c15 >> 33) {}

std::vector<Scheduler::Thread>& Scheduler::threads() {
  static auto* instance = new std::vector<Thread>(kMaxThreads);
  return *instance;
}

void Scheduler::run() {
  for (uint32_t group : shuffled(dispatch_.groups, random_)) {
    group_ = group;
    try {
      run_group();
    } catch (const Fault& fault) {
      throw Fault(std::string(dispatch_.kernel->name) + ", group " + std::to_string(group) +
                  ", seed " + std::to_string(dispatch_.seed) + ": " + fault.what());
    }
  }
  memory_.write_back();
}

void Scheduler::run_group() {
  Thread* const all = threads().data();
  for (uint32_t i = 0; i < dispatch_.threads; ++i) {
    all[i].index = i;
    all[i].fiber.reset(thread_main);
  }
  memory_.begin_group();
  fuel_ = dispatch_.fuel;
  do {
    for (uint32_t simdgroup : shuffled(dispatch_.threads / kLanes, random_)) {
      run_simdgroup(all + simdgroup * kLanes);
    }
    for (uint32_t i = kLanes; i < dispatch_.threads; i += kLanes) check_together(all[0], all[i]);
    memory_.fence(all[0].uniform);
  } while (all[0].state == State::kAtBarrier);
}

// Runs the lanes of one SIMD group until they reach a barrier or end.
void Scheduler::run_simdgroup(Thread* lanes) {
  do {
    const uint32_t first = random_(), step = random_() | 1;
    for (uint32_t i = 0; i < kLanes; ++i) {
      thread_ = &lanes[(first + i * step) % kLanes];
      thread_->fiber.resume();
      if (thread_->state == State::kFailed) throw Fault(fault_ + locate(*thread_));
    }
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      check_together(lanes[0], lanes[lane]);
      exchanged_[lane] = lanes[lane].word;
    }
    if (lanes[0].state == State::kAtProduct) emulator::multiply_add(matrix_layout(), product_);
  } while (lanes[0].waits_for_lanes());
}

void Scheduler::check_together(const Thread& a, const Thread& b) const {
  const bool together = a.state == b.state && a.site == b.site;
  if (together && a.uniform == b.uniform) return;
  const bool exchange = a.waits_for_lanes() || b.waits_for_lanes();
  const char* fault = together ? "a matrix's address, a shuffle's mask or a barrier's flags differ"
                      : exchange ? "a SIMD function with an inactive lane"
                                 : "a barrier that not every thread reaches";
  throw Fault(fault + locate(a) + locate(b));
}

std::string Scheduler::locate(const Thread& thread) const {
  const std::string name = "\n  thread " + std::to_string(thread.index);
  if (thread.state == State::kEnded) return name + " has ended";
  const auto begin = reinterpret_cast<uintptr_t>(dispatch_.kernel->image_begin);
  const auto end = reinterpret_cast<uintptr_t>(dispatch_.kernel->image_end);
  std::vector<uintptr_t> calls;
  thread.fiber.walk_calls(thread.frame, [&](uintptr_t return_address) {
    if (begin < return_address && return_address < end) calls.push_back(return_address - begin - 1);
  });
  return name + " is at " + source_lines(*dispatch_.kernel, calls);
}

void Scheduler::thread_main() {
  Scheduler& self = *current;
  const Kernel& kernel = *self.dispatch_.kernel;
  auto* arguments = static_cast<Word*>(alloca(kernel.parameter_count * sizeof(Word)));
  for (unsigned i = 0; i < kernel.parameter_count; ++i) arguments[i] = self.argument(i);
  kernel.run(arguments);
  self.wait(State::kEnded, 0);
  std::abort();
}

Word Scheduler::argument(unsigned parameter) const {
  if (const Word address = memory_.address(parameter)) return address;
  const std::string_view position = dispatch_.kernel->parameters[parameter].attribute;
  const Word index = thread_->index;
  if (position == "threadgroup_position_in_grid") return group_;
  if (position == "simdgroup_index_in_threadgroup") return index / kLanes;
  if (position == "thread_index_in_simdgroup") return index % kLanes;
  if (position == "thread_position_in_grid") return Word{group_} * dispatch_.threads + index;
  if (position == "threads_per_threadgroup") return dispatch_.threads;
  return index;
}

// If two branches call a function that has a barrier, the threads are at different barriers. So the
// place where a thread waits is identified by its whole chain of calls.
[[gnu::noinline]] void Scheduler::wait(State state, uint32_t uniform) {
  Thread& thread = *thread_;
  thread.state = state;
  thread.uniform = uniform;
  thread.frame = __builtin_frame_address(0);
  uint64_t site = 0;
  thread.fiber.walk_calls(thread.frame,
                          [&](uintptr_t call) { site = site * 0x100000001b3 + call; });
  thread.site = site;
  thread.fiber.suspend();
  asm volatile("");  // This prevents a tail call, because the frame must outlast the wait.
}

void Scheduler::barrier(uint32_t flags) {
  burn_fuel();
  wait(State::kAtBarrier, flags);
}

const std::array<uint32_t, kLanes>& Scheduler::exchange(uint32_t word, uint32_t uniform) {
  burn_fuel();
  thread_->word = word;
  wait(State::kAtExchange, uniform);
  return exchanged_;
}

LanePair Scheduler::multiply_add(const LaneProduct& share) {
  burn_fuel();
  product_[lane()] = share;
  wait(State::kAtProduct, 0);
  return product_[lane()].sums;
}

void Scheduler::access_shared(Access access, uintptr_t address, size_t size) {
  try {
    return memory_.access(access, address, size, thread_->index);
  } catch (const Fault& fault) {
    fault_ = fault.what();
  }
  fail(fault_);
}

// An exception cannot unwind the kernel's frames, so the fiber is suspended and never resumed.
void Scheduler::fail(const std::string& fault) {
  fault_ = fault;
  wait(State::kFailed, 0);
  std::abort();
}

}  // namespace emulator
