#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/gpu/metal/emulator/emulator.h"

namespace emulator {

enum class Access { kRead, kWrite, kAtomic };

// These have the values of mem_flags in msl/metal_stdlib.
enum Fence : uint32_t { kDeviceFence = 1, kThreadgroupFence = 2 };

// Checks every access that one dispatch makes outside its threads' stacks. The kernel works on
// copies of its buffers that have gaps between them, so an overrun cannot land in another array.
//
// Time is counted in epochs. Each group starts a new epoch, and so does each barrier that fences
// the memory in question. Two threads race if they touch the same byte in the same epoch or from
// different groups, unless both only read it or both update it atomically. The rule does not depend
// on which thread happened to run first.
class Memory {
 public:
  explicit Memory(const Dispatch& dispatch);

  Word address(unsigned parameter) const { return addresses_[parameter]; }

  void write_back() const;

  void begin_group();
  void fence(uint32_t flags);

  // Throws Fault if the access is out of bounds, races with another, or reads unwritten memory.
  void access(Access access, uintptr_t address, size_t size, uint16_t thread);

 private:
  struct Touch {
    uint32_t epoch = 0;  // Zero means that the byte has not been touched.
    uint16_t thread = 0;
  };

  struct History {
    Touch write, read, atomic;
  };

  struct Region {
    std::string name;
    uintptr_t begin = 0;
    size_t size = 0;
    bool writable = false;
    Fence fence = kDeviceFence;
    uint8_t* home = nullptr;
    uint8_t* written = nullptr;
    std::vector<uint8_t> copy;
    std::vector<History> history;  // Each byte has one, allocated at the first tracked access.
  };

  void track(Region& region, Access access, size_t offset, size_t size, uint16_t thread);
  std::string describe_stray(uintptr_t address) const;

  std::vector<Region> regions_;
  std::vector<Word> addresses_;
  uint32_t clock_ = 0;
  uint32_t group_epoch_ = 0;
  uint32_t device_epoch_ = 0;
  uint32_t threadgroup_epoch_ = 0;
};

}  // namespace emulator
