// The description that a compiled kernel gives of itself. Kernels include this header too, so it
// cannot use the C++ library.
#pragma once

namespace emulator {

using Word = unsigned long;  // A Word holds one argument, which is an address or a position.

struct Parameter {
  const char* name;
  const char* attribute;  // This is "buffer", "threadgroup" or the name of a position.
  unsigned index;

  // These describe what the parameter points to. The space is empty if it is not a pointer.
  const char* space;
  Word size;
  Word alignment;
  bool writable;
};

struct Kernel {
  const char* name;
  unsigned max_threads;  // This is the largest group, or zero if the kernel declares no limit.
  const Parameter* parameters;
  unsigned parameter_count;
  void (*run)(const Word* arguments);

  // These bound the kernel's shared library, where its program-scope constants lie.
  const char* image_begin;
  const char* image_end;
};

}  // namespace emulator

extern "C" [[gnu::visibility("default")]] const emulator::Kernel emulator_kernel;
