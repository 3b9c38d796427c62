// The objects that turn MSL source into a pipeline.
#pragma once

#include <cstddef>
#include <string>

#include "tests/gpu/metal/mock/foundation.h"
#include "tests/gpu/metal/emulator/kernel.h"

namespace metal_mock {

// Checks the source and compiles it for the emulator. If the source is invalid, this throws
// std::runtime_error with the compiler's messages.
const emulator::Kernel& compile(const std::string& text);

class CompileOptions : public Object {
 public:
  CompileOptions() : Object(kClass) {}

  bool is_exact() const { return safe_math_ && precise_functions_; }
  bool is_version_3_1() const { return language_version_ == (3 << 16) + 1; }

 private:
  void set_fast_math(bool fast) { safe_math_ = precise_functions_ = !fast; }
  void set_math_mode(long mode);
  void set_functions(long functions);
  void set_language_version(size_t version) { language_version_ = version; }

  static const Class kClass;
  bool safe_math_ = false;
  bool precise_functions_ = false;
  size_t language_version_ = 0;
};

struct Function : Object {
  explicit Function(const emulator::Kernel& kernel) : Object(kClass), kernel(kernel) {}

  static const Class kClass;
  const emulator::Kernel& kernel;
};

class Library : public Object {
 public:
  static Library* create(String* source, CompileOptions* options, Error** error);

 private:
  explicit Library(const emulator::Kernel& kernel) : Object(kClass), kernel_(kernel) {}
  Function* new_function(String* name);

  static const Class kClass;
  const emulator::Kernel& kernel_;
};

class Pipeline : public Object {
 public:
  static Pipeline* create(Function* function, Error** error);

  const emulator::Kernel& kernel() const { return kernel_; }
  size_t max_threads() { return max_threads_; }
  size_t static_threadgroup_bytes();

 private:
  explicit Pipeline(const emulator::Kernel& kernel);
  size_t simd_width();

  static const Class kClass;
  const emulator::Kernel& kernel_;
  size_t max_threads_;
};

}  // namespace metal_mock
