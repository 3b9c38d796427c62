// The emulator runs a compiled kernel on the CPU, one thread at a time. It stops at the first
// operation whose result a GPU would leave undefined.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/gpu/metal/emulator/kernel.h"

namespace emulator {

inline constexpr uint32_t kLanes = 32;
inline constexpr uint32_t kMaxThreads = 1024;

// Fresh memory is filled with this byte. Repeated, it makes a negative number in every signed type,
// and a huge one in every floating-point type.
inline constexpr uint8_t kPoison = 0xfb;

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The memory that a pointer parameter may touch.
struct Span {
  uint8_t* data = nullptr;  // This is null for threadgroup memory, which the emulator provides.
  size_t size = 0;
  uint8_t* written = nullptr;  // Memory that starts undefined has a flag for each written byte.
};

// Says which lane holds which elements of a matrix. The MSL specification leaves that open.
enum class MatrixLayout { kApple, kRowMajor };

struct Dispatch {
  const Kernel* kernel = nullptr;
  std::vector<Span> spans;  // There is one for each of the kernel's parameters.
  uint32_t groups = 0;
  uint32_t threads = 0;  // The size of a group is a multiple of kLanes.
  uint64_t seed = 0;     // The seed orders the groups, SIMD groups and lanes.
  uint64_t fuel = 0;     // A group counts as hung after this many accesses and waits.
  MatrixLayout matrix_layout = MatrixLayout::kApple;
};

// Runs the dispatch, and throws Fault at the first finding. Callers on several threads take turns.
void run(const Dispatch& dispatch);

// Returns the files and lines of these offsets into the kernel's library, for a Fault's message.
// Only the code that compiled the kernel knows them, so mock/compile.cc defines this.
std::string source_lines(const Kernel& kernel, const std::vector<uintptr_t>& offsets);

}  // namespace emulator
