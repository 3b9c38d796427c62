// What tests can set and see. mock.py is the other side.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace metal_mock {

// mock.py describes each.
struct Settings {
  uint64_t seed = 0;
  uint64_t fuel = uint64_t{1} << 31;
  uint64_t macos_version = 15;
  uint64_t default_device = true;
  uint64_t listed_device = true;
  uint64_t max_buffer_length = uint64_t{1} << 33;
  uint64_t max_threads = 0;
  uint64_t simd_width = 32;
  uint64_t static_threadgroup_bytes = 0;
  uint64_t matrices = true;
  uint64_t row_major_matrices = false;
  uint64_t watchdog = 0;
  uint64_t fail_queue = false;
  uint64_t fail_library = false;
  uint64_t fail_pipeline = false;
  uint64_t fail_no_copy = false;
  uint64_t fail_allocation = false;
  uint64_t fail_command_buffer = false;
  uint64_t fail_execution = false;
};

Settings settings();

// Differs for each dispatch, and starts again from Settings::seed when that is set.
uint64_t next_seed();

// Records a broken rule. On a Mac it would be an abort, a leak or undefined behaviour.
void violation(const std::string& message);

// Returns `holds`, and records the violation if it is false.
bool require(bool holds, const std::string& message);

// Those of the calling thread since it last asked.
std::vector<std::string> take_thread_violations();

}  // namespace metal_mock
