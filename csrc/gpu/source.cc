// Assembles a kernel's source text from the files of kernels/, which the build embeds.
#include "csrc/gpu/source.h"

#include <set>
#include <sstream>
#include <stdexcept>

#include "embedded_kernels.h"

namespace jmo::gpu {
namespace {

constexpr const char* kMatrices = "kernels/prelude/matrix.h";

// Metal cannot include local files from a source string, so this class pastes in each included
// file, once.
class Flattener {
 public:
  Flattener(const Kernel& kernel, const char* matrices) : kernel_(kernel), matrices_(matrices) {}

  std::string operator()(std::string path) {
    if (path == kMatrices) path = matrices_;
    if (!seen_.insert(path).second) return "";
    constexpr std::string_view kInclude = "#include \"";
    const auto mark = [&](int line) {
      return "#line " + std::to_string(line) + " \"" + path + "\"";
    };
    std::istringstream lines(read(path));
    std::string text = mark(1) + "\n", line;
    for (int next = 2; std::getline(lines, line); ++next) {
      if (line.rfind(kInclude, 0) == 0) {
        line.erase(0, kInclude.size());
        line = (*this)(line.substr(0, line.find('"'))) + mark(next);
      }
      text += line == "#pragma once" ? "\n" : line + "\n";
    }
    return text;
  }

 private:
  std::string read(const std::string& path) const {
    if (path == "specialization.h") return *kernel_.specialization;
    for (const auto& file : embedded::kFiles) {
      if (file.path == path) return file.text;
    }
    throw std::logic_error("there is no file " + path);
  }

  const Kernel& kernel_;
  const char* matrices_;
  std::set<std::string> seen_;
};

// Apple's compiler leaves a bare `#pragma unroll` to the driver, which may keep the loop, and then
// puts the arrays that the loop indexes on the stack. The kernels cannot use Clang's pragma for
// full unrolling themselves, because NVRTC does not know it.
std::string with_full_unrolling(std::string text) {
  constexpr std::string_view kBare = "#pragma unroll\n";
  for (size_t at = 0; (at = text.find(kBare, at)) != text.npos;) {
    text.replace(at, kBare.size(), "#pragma clang loop unroll(full)\n");
  }
  return text;
}

// Removes MSL's attributes, which mean nothing to NVRTC.
std::string without_attributes(std::string text) {
  for (size_t at = 0; (at = text.find("[[", at)) != text.npos;) {
    text.erase(at, text.find("]]", at) + 2 - at);
  }
  return text;
}

}  // namespace

std::string metal_source(const Kernel& kernel) {
  Flattener flatten(kernel, kMatrices);
  const std::string prelude = flatten("kernels/prelude/metal.h");
  return prelude + "#define KERNEL_NAME " + kernel.name + "\n#define KERNEL_THREADS " +
         std::to_string(kernel.threads) + "\n" + with_full_unrolling(flatten(kernel.file));
}

std::string cuda_source(const Kernel& kernel) {
  std::ostringstream text;
  Flattener flatten(kernel, "kernels/prelude/cuda_matrix.h");
  text << flatten("kernels/prelude/cuda.h") << "#define KERNEL_NAME msl_entry\n"
       << without_attributes(flatten(kernel.file)) << "#define CUDA_KERNEL_NAME " << kernel.name
       << "\nconstexpr int kMaxBuffers = " << kMaxBuffers << ", kThreads = " << kernel.threads
       << ", kGroupsAtOnce = " << kernel.groups_at_once << ";\n"
       << flatten("kernels/prelude/cuda_entry.h");
  return text.str();
}

}  // namespace jmo::gpu
