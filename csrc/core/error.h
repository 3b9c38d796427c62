#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace jmo {

// This says that the caller's arguments are wrong. Any other exception is a failure of the machine
// or a driver.
struct InvalidArgument : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Gives the enumerator whose row of a table has this name.
template <typename Enum, typename Row, size_t N>
Enum named(const Row (&table)[N], std::string_view name, const char* what) {
  for (size_t i = 0; i < N; ++i) {
    if (table[i].name == name) return static_cast<Enum>(i);
  }
  throw InvalidArgument(std::string("unknown ") + what + " '" + std::string(name) + "'");
}

}  // namespace jmo
