// A custom call, decoded and checked by what its kernel family declares. docs/ffi.md has the
// format.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "csrc/core/axes.h"
#include "csrc/core/dtype.h"
#include "csrc/core/error.h"

namespace jmo {

struct Array {
  DType dtype = DType::kU8;
  Shape shape;
  void* data = nullptr;  // This is null in a call that is only planned.
};

// What the kernels do with an array.
enum class Role {
  kInput,      // They read it in packs of up to 16 bytes, if it is aligned.
  kSetting,    // They read a few numbers from it for each line or batch entry.
  kResult,     // They write it.
  kWorkspace,  // It is scratch memory of any size.
};

constexpr bool is_result(Role role) { return role >= Role::kResult; }

class Call;

// The declaration of an operand or a result.
struct Operand {
  using Presence = bool (*)(const Call&, const Operand&);

  std::string_view name;
  Role role;
  Pattern axes;
  std::optional<DType> dtype = {};  // It is given if the dtype is always the same.
  Presence present = nullptr;       // It is given if the operand is optional.
};

inline const Operand kWorkspace = {"workspace", Role::kWorkspace, "", DType::kU8};

// Says that an operand is present if the attribute "has_<name>" is true.
bool flagged(const Call& call, const Operand& operand);

// Says the same, for an operand that programs exported by earlier releases have no attribute for.
bool flagged_if_known(const Call& call, const Operand& operand);

// What a family of kernels declares. Its GPU entry point takes its buffers in the same order.
// Never destroy a Signature: XLA's threads may still run a handler while the process exits.
struct Signature {
  const char* target;
  // The operands come first, and then the results. The call's main array is its first input, or
  // its first result if it has no input.
  std::vector<Operand> operands;
};

using Attribute = std::variant<bool, int64_t, double, std::string_view, Shape>;

// Sets `value` and returns true, if there is such an attribute of the type that `value` holds.
using Attributes = std::function<bool(std::string_view name, Attribute& value)>;

Attributes attributes_in(std::map<std::string, Attribute> values);

// A declared operand, with the array that the call has for it. It is false if the call has none.
struct Argument : Array {
  const Operand* declared = nullptr;
  bool present = false;
  size_t first_axis = 0;  // Its axes start at this index of the call's `axes`.

  explicit operator bool() const { return present; }
  size_t bytes() const;

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }

  // Throws InvalidArgument if the array has another dtype.
  void expect(DType wanted) const;
};

// Anyone can write a custom call by hand. So the constructor checks the number of arrays, their
// declared dtypes and their shapes, and throws InvalidArgument if any is wrong.
class Call {
 public:
  Call(const Signature& signature, Attributes attributes, std::vector<Array> operands,
       std::vector<Array> results);
  Call(const Call&) = delete;  // `axes` points into the call's own vectors.
  Call(Call&&) = default;

  template <typename T>
  T attribute(std::string_view name) const {
    Attribute value = T();
    if (attributes_(name, value)) return std::get<T>(std::move(value));
    throw InvalidArgument("the attribute '" + std::string(name) +
                          "' is missing or has a wrong type");
  }

  // Reads an attribute that a call may lack.
  template <typename T>
  T attribute_or(std::string_view name, T otherwise) const {
    Attribute value = otherwise;
    return attributes_(name, value) ? std::get<T>(std::move(value)) : otherwise;
  }

  // The first throws if the family declares no such operand. The second gives null unless the call
  // has one.
  const Argument& operator[](std::string_view name) const;
  const Argument* find(std::string_view name) const;

  const Argument& main() const { return arguments[main_]; }

  const Signature& signature;
  std::vector<Argument> arguments;  // These are in the order of the declaration, present or not.
  NamedAxes axes;

  // Tells whether XLA rounds a * b + c only once in a dtype, on the device where this call runs. It
  // is null if XLA never does.
  bool (*fuses)(DType) = nullptr;

 private:
  void name_axes();

  Attributes attributes_;
  size_t main_ = 0;
};

}  // namespace jmo
