#include "tests/gpu/metal/mock/library.h"

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <string_view>

#include "tests/gpu/metal/mock/control.h"

namespace metal_mock {
namespace {

// On a Mac, a pipeline's thread limit depends on how many registers its kernel uses, and each of
// these values occurs. The mock picks one by the kernel's name.
size_t thread_limit(const emulator::Kernel& kernel) {
  constexpr size_t kLimits[] = {768, 896, 1024};
  return kLimits[std::hash<std::string_view>()(kernel.name) % std::size(kLimits)];
}

bool has_macos_15(const char* selector) {
  return require(settings().macos_version >= 15, std::string(selector) + " needs macOS 15");
}

}  // namespace

const Class CompileOptions::kClass = {
    "MTLCompileOptions",
    {method<&CompileOptions::set_fast_math>("setFastMathEnabled:"),
     method<&CompileOptions::set_math_mode>("setMathMode:"),
     method<&CompileOptions::set_functions>("setMathFloatingPointFunctions:"),
     method<&CompileOptions::set_language_version>("setLanguageVersion:")}};

void CompileOptions::set_math_mode(long mode) {
  if (has_macos_15("setMathMode:")) safe_math_ = mode == 0;
}

void CompileOptions::set_functions(long functions) {
  if (has_macos_15("setMathFloatingPointFunctions:")) precise_functions_ = functions == 1;
}

const Class Function::kClass = {"MTLFunction", {}};

const Class Library::kClass = {"MTLLibrary",
                               {method<&Library::new_function>("newFunctionWithName:")}};

Library* Library::create(String* source, CompileOptions* options, Error** error) {
  require(options && options->is_exact(), "fast math is on");
  require(options && options->is_version_3_1(), "the language version is not pinned to 3.1");
  if (settings().fail_library) return fail_with(error, "injected compiler failure");
  if (!settings().matrices && source->text().find("simdgroup_float8x8") != std::string::npos) {
    return fail_with(error, "unknown type name 'simdgroup_float8x8'");
  }
  try {
    return new Library(compile(source->text()));
  } catch (const std::runtime_error& failure) {
    violation(std::string("invalid MSL:\n") + failure.what());
    return fail_with(error, failure.what());
  }
}

Function* Library::new_function(String* name) {
  return name->text() == kernel_.name ? new Function(kernel_) : nullptr;
}

const Class Pipeline::kClass = {
    "MTLComputePipelineState",
    {method<&Pipeline::max_threads>("maxTotalThreadsPerThreadgroup"),
     method<&Pipeline::static_threadgroup_bytes>("staticThreadgroupMemoryLength"),
     method<&Pipeline::simd_width>("threadExecutionWidth")}};

Pipeline* Pipeline::create(Function* function, Error** error) {
  if (!require(function, "a pipeline is made from a nil function")) return nullptr;
  if (settings().fail_pipeline) return fail_with(error, "injected pipeline failure");
  return new Pipeline(function->kernel);
}

Pipeline::Pipeline(const emulator::Kernel& kernel)
    : Object(kClass), kernel_(kernel), max_threads_(settings().max_threads) {
  if (max_threads_ == 0) max_threads_ = thread_limit(kernel);
  if (kernel.max_threads) max_threads_ = std::min<size_t>(max_threads_, kernel.max_threads);
}

size_t Pipeline::static_threadgroup_bytes() { return settings().static_threadgroup_bytes; }

size_t Pipeline::simd_width() { return settings().simd_width; }

}  // namespace metal_mock
