#include "tests/gpu/metal/emulator/memory.h"

#include <algorithm>
#include <cstring>
#include <string_view>

namespace emulator {
namespace {

constexpr uint16_t kSeveralThreads = 0xffff;

constexpr size_t kGapBytes = 4096;

std::string describe(Access access, size_t size) {
  constexpr const char* kNames[] = {"read of ", "write of ", "atomic update of "};
  return kNames[static_cast<int>(access)] + std::to_string(size) + " bytes";
}

std::string describe(uint16_t thread) {
  return thread == kSeveralThreads ? "other threads" : "thread " + std::to_string(thread);
}

}  // namespace

Memory::Memory(const Dispatch& dispatch) {
  const Kernel& kernel = *dispatch.kernel;
  for (unsigned i = 0; i < kernel.parameter_count; ++i) {
    const Parameter& parameter = kernel.parameters[i];
    const Span& span = dispatch.spans[i];
    const std::string_view space = parameter.space;
    if (space.empty()) {
      addresses_.push_back(0);
      continue;
    }
    Region& region = regions_.emplace_back();
    region.name = parameter.name;
    region.size = span.size;
    region.writable = parameter.writable;
    region.fence = space == "threadgroup" ? kThreadgroupFence : kDeviceFence;
    region.home = span.data;
    region.written = span.written;

    // The copy is aligned as the original is, and has a gap on each side.
    region.copy.assign(span.size + 3 * kGapBytes, kPoison);
    const auto first = reinterpret_cast<uintptr_t>(region.copy.data()) + kGapBytes;
    region.begin = first + (reinterpret_cast<uintptr_t>(span.data) - first) % kGapBytes;
    if (span.data) std::memcpy(reinterpret_cast<void*>(region.begin), span.data, span.size);
    addresses_.push_back(region.begin);
  }

  Region& constants = regions_.emplace_back();
  constants.name = "the program's constants";
  constants.begin = reinterpret_cast<uintptr_t>(kernel.image_begin);
  constants.size = kernel.image_end - kernel.image_begin;
}

void Memory::write_back() const {
  for (const Region& region : regions_) {
    if (!region.home || !region.writable) continue;
    std::memcpy(region.home, reinterpret_cast<const void*>(region.begin), region.size);
  }
}

void Memory::begin_group() { group_epoch_ = device_epoch_ = threadgroup_epoch_ = ++clock_; }

void Memory::fence(uint32_t flags) {
  if (flags & kDeviceFence) device_epoch_ = ++clock_;
  if (flags & kThreadgroupFence) threadgroup_epoch_ = ++clock_;
}

void Memory::access(Access access, uintptr_t address, size_t size, uint16_t thread) {
  for (Region& region : regions_) {
    const size_t offset = address - region.begin;
    if (offset >= region.size || size > region.size - offset) continue;
    if (region.writable || region.written || access != Access::kRead) {
      track(region, access, offset, size, thread);
    }
    return;
  }
  throw Fault("out-of-bounds " + describe(access, size) + describe_stray(address));
}

void Memory::track(Region& region, Access access, size_t offset, size_t size, uint16_t thread) {
  const auto fail = [&](const std::string& fault) {
    throw Fault(fault + ": " + describe(access, size) + " at offset " + std::to_string(offset) +
                " of " + region.name);
  };
  if (access != Access::kRead && !region.writable) fail("read-only memory");
  if (region.history.empty()) region.history.resize(region.size);

  // Each group has its own threadgroup memory, so only device memory can race between groups.
  const bool device = region.fence == kDeviceFence;
  const uint32_t epoch = device ? device_epoch_ : threadgroup_epoch_;
  const auto from_other_group = [&](Touch touch) {
    return device && touch.epoch != 0 && touch.epoch < group_epoch_;
  };
  const auto concurrent = [&](Touch touch) {
    return touch.epoch == epoch && touch.thread != thread;
  };
  const auto check_ordered = [&](Touch touch, const char* what) {
    if (from_other_group(touch)) fail(std::string("race with a ") + what + " by another group");
    if (concurrent(touch)) {
      fail(std::string("race with a ") + what + " by " + describe(touch.thread) +
           ", with no barrier between that fences " + (device ? "device" : "threadgroup") +
           " memory");
    }
  };

  for (size_t byte = offset; byte < offset + size; ++byte) {
    History& history = region.history[byte];
    check_ordered(history.write, "write");
    if (access != Access::kAtomic) check_ordered(history.atomic, "sum");
    if (access != Access::kRead) check_ordered(history.read, "read");
    if (access == Access::kWrite) {
      history.write = {epoch, thread};
      if (region.written) region.written[byte] = true;
      continue;
    }
    const bool defined =
        device ? !region.written || region.written[byte] : history.write.epoch >= group_epoch_;
    if (!defined) fail("unwritten memory, or a race with its first write");
    Touch& touch = access == Access::kRead ? history.read : history.atomic;
    if (!from_other_group(touch)) touch = {epoch, concurrent(touch) ? kSeveralThreads : thread};
  }
}

std::string Memory::describe_stray(uintptr_t address) const {
  const auto offset = [&](const Region& region) { return int64_t(address - region.begin); };
  const auto distance = [&](const Region& region) {
    return offset(region) < 0 ? -offset(region) : offset(region) - int64_t(region.size);
  };
  const Region& nearest = *std::min_element(
      regions_.begin(), regions_.end(),
      [&](const Region& a, const Region& b) { return distance(a) < distance(b); });
  return " at offset " + std::to_string(offset(nearest)) + " of " + nearest.name + ", which has " +
         std::to_string(nearest.size) + " bytes";
}

}  // namespace emulator
