#pragma once

#include <string>
#include <string_view>

#include "csrc/core/dtype.h"

namespace jmo::gpu {

// Writes the struct of constants that a kernel is compiled for. It holds no array size.
struct Config {
  std::string members;
  std::string label;  // the part of the kernel's name that tells them

  void type(std::string_view name, std::string_view value) { add("using ", name, value); }
  void type(std::string_view name, DType dtype) {
    type(name, info(dtype).msl);
    label.append("_").append(info(dtype).name);
  }

  void number(std::string_view name, uint64_t value) {
    add("static constant constexpr int ", name, std::to_string(value));
  }

  void flag(std::string_view name, bool value) {
    add("static constant constexpr bool ", name, value ? "true" : "false");
    if (value) label.append("_").append(name);
  }

  // `kernel` is a type, which may use Config.
  std::string specialization(const std::string& kernel) const {
    return "namespace jmo {\nstruct Config {\n" + members + "};\nusing Kernel = " + kernel +
           ";\n}  // namespace jmo\n";
  }

 private:
  void add(std::string_view what, std::string_view name, std::string_view value) {
    members.append("  ").append(what).append(name).append(" = ").append(value).append(";\n");
  }
};

}  // namespace jmo::gpu
