// The functions that a compiled kernel calls. msl/metal_stdlib and entry.h declare some of them,
// and clang's sanitizers insert calls to the rest.

#include <cstdint>
#include <cstring>
#include <string>
#include <utility>

#include "tests/gpu/metal/emulator/scheduler.h"

namespace {

using emulator::Access;
using emulator::kLanes;
using emulator::LanePair;

emulator::Scheduler& scheduler() { return *emulator::Scheduler::current; }

void on_read(const void* address, size_t size) { scheduler().access(Access::kRead, address, size); }
void on_write(const void* address, size_t size) {
  scheduler().access(Access::kWrite, address, size);
}

uint32_t checked_lane(uint32_t lane) {
  if (lane >= kLanes) scheduler().fail("a shuffle from lane " + std::to_string(lane));
  return lane;
}

}  // namespace

extern "C" {

void __emulator_barrier(uint32_t flags) { scheduler().barrier(flags); }

// A thread runs until it waits, so nothing can come between the read and the write.
uint32_t __emulator_atomic_add(uint32_t* word, uint32_t value) {
  scheduler().access(Access::kAtomic, word, sizeof *word);
  return std::exchange(*word, *word + value);
}

uint32_t __emulator_ballot(bool vote) {
  const auto& votes = scheduler().exchange(vote, 0);
  uint32_t ballot = 0;
  for (uint32_t lane = 0; lane < kLanes; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

uint32_t __emulator_shuffle(uint32_t word, uint32_t lane) {
  return scheduler().exchange(word, 0)[checked_lane(lane)];
}

uint32_t __emulator_shuffle_xor(uint32_t word, uint32_t mask) {
  const uint32_t lane = checked_lane(scheduler().lane() ^ mask);
  return scheduler().exchange(word, mask)[lane];
}

uint32_t __emulator_matrix_place(uint64_t address) {
  scheduler().exchange(0, address ^ address >> 32);
  return emulator::matrix_place(scheduler().matrix_layout(), scheduler().lane());
}

void __emulator_multiply_add(LanePair* result, const LanePair* a, const LanePair* b,
                             const LanePair* sums) {
  *result = scheduler().multiply_add({*a, *b, *sums});
}

void __emulator_check_alignment(uintptr_t address, uintptr_t alignment) {
  if (address % alignment == 0) return;
  scheduler().fail("a pointer is not aligned to " + std::to_string(alignment) + " bytes");
}

void __tsan_init() {}

#define DEFINE_ACCESSES(size)                                                       \
  void __tsan_read##size(const void* address) { on_read(address, size); }           \
  void __tsan_write##size(const void* address) { on_write(address, size); }         \
  void __tsan_unaligned_read##size(const void* address) { on_read(address, size); } \
  void __tsan_unaligned_write##size(const void* address) { on_write(address, size); }
DEFINE_ACCESSES(1)
DEFINE_ACCESSES(2)
DEFINE_ACCESSES(4)
DEFINE_ACCESSES(8)
DEFINE_ACCESSES(16)
#undef DEFINE_ACCESSES

void* __tsan_memcpy(void* to, const void* from, size_t size) {
  on_read(from, size);
  on_write(to, size);
  return std::memmove(to, from, size);
}

void* __tsan_memset(void* to, int byte, size_t size) {
  on_write(to, size);
  return std::memset(to, byte, size);
}

// clang-format off
void __ubsan_handle_out_of_bounds() { scheduler().fail("an index beyond an array's bounds"); }
void __ubsan_handle_divrem_overflow() { scheduler().fail("an integer division by zero"); }
void __ubsan_handle_shift_out_of_bounds() { scheduler().fail("a shift by the width or more"); }
void __ubsan_handle_float_cast_overflow() { scheduler().fail("a float that fits no integer"); }
void __ubsan_handle_add_overflow() { scheduler().fail("signed overflow"); }
void __ubsan_handle_sub_overflow() { scheduler().fail("signed overflow"); }
void __ubsan_handle_mul_overflow() { scheduler().fail("signed overflow"); }
void __ubsan_handle_negate_overflow() { scheduler().fail("signed overflow"); }
// clang-format on

// Clang calls this to round to bfloat, and libgcc has it only from version 13.
__bf16 __truncsfbf2(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  const uint32_t rounded = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_bit_cast(__bf16, static_cast<uint16_t>(rounded >> 16));
}

}  // extern "C"
