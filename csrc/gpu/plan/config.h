// Writes the compile-time constants that specialise a kernel.
#pragma once

#include <string>
#include <string_view>

#include "csrc/core/dtype.h"

namespace jmo::gpu {

// Builds the text of the struct `Config`, which a kernel's templates take as C. It holds no array
// size, so that arrays of many sizes share one compiled kernel.
struct Config {
  std::string members;
  std::string label;        // This part of the kernel's name shows the constants.
  std::string definitions;  // This text comes before the struct.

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

  std::string named(const std::string& name) const {
    return "struct " + name + " {\n" + members + "};\n";
  }

  // Returns the text of "specialization.h". `kernel` names a type, and may refer to Config.
  std::string specialization(const std::string& kernel) const {
    return "namespace jmo {\n" + definitions + named("Config") + "using Kernel = " + kernel +
           ";\n}  // namespace jmo\n";
  }

 private:
  void add(std::string_view what, std::string_view name, std::string_view value) {
    members.append("  ").append(what).append(name).append(" = ").append(value).append(";\n");
  }
};

}  // namespace jmo::gpu
