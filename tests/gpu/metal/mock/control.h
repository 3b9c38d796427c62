// The settings that tests can change, and the violations that they can read back. Tests reach both
// through mock.py.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace metal_mock {

// mock.py reads the names from this struct, so each field must be a uint64_t with a default.
struct Settings {
  uint64_t seed = 0;                  // This decides the next dispatch's order of threads.
  uint64_t fuel = uint64_t{1} << 31;  // A group counts as hung after this many accesses and waits.
  uint64_t macos_version = 15;
  uint64_t default_device = true;  // MTLCreateSystemDefaultDevice finds a device.
  uint64_t listed_device = true;   // MTLCopyAllDevices finds a device.
  uint64_t max_buffer_length = uint64_t{1} << 33;
  uint64_t max_threads = 0;  // This limits new pipelines. Zero gives each 768, 896 or 1024.
  uint64_t simd_width = 32;
  uint64_t static_threadgroup_bytes = 0;  // Every pipeline takes this much for itself.
  uint64_t matrices = true;               // A kernel that uses simdgroup matrices compiles.
  uint64_t row_major_matrices = false;    // Lanes hold a matrix row by row, unlike on Apple's GPUs.
  uint64_t watchdog = 0;  // A command buffer with more dispatches times out. Zero means no limit.

  // Each of these makes one of Metal's functions fail, in the way that Metal would report it.
  uint64_t fail_queue = false;
  uint64_t fail_library = false;
  uint64_t fail_pipeline = false;
  uint64_t fail_no_copy = false;
  uint64_t fail_allocation = false;
  uint64_t fail_command_buffer = false;
  uint64_t fail_execution = false;
};

Settings settings();

// Returns a new seed for each dispatch. Changing the settings restarts the sequence at `seed`.
uint64_t next_seed();

// Records that one of Metal's rules was broken. On a Mac, the result would be an abort, a leak or
// undefined behaviour.
void violation(const std::string& message);

// Returns `holds`, and records the violation if it is false.
bool require(bool holds, const std::string& message);

// Returns the violations that the calling thread has caused since it last asked.
std::vector<std::string> take_thread_violations();

}  // namespace metal_mock
