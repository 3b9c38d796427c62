#include "csrc/ffi/decode.h"

#include <algorithm>

namespace jmo {
namespace {

namespace ffi = xla::ffi;
using Xla = ffi::DataType;

// These are in the order of DType. Old FFI headers have no names for the two 4-bit types.
constexpr Xla kXlaTypes[] = {Xla::PRED, Xla::S8,  Xla::S16, Xla::S32, Xla::S64,
                             Xla::U8,   Xla::U16, Xla::U32, Xla::U64, Xla::F16,
                             Xla::BF16, Xla::F32, Xla::F64, Xla{21},  Xla{22}};

ffi::AnyBuffer unwrapped(ffi::AnyBuffer operand) { return operand; }
ffi::AnyBuffer unwrapped(ffi::Result<ffi::AnyBuffer> result) { return *result; }

template <typename Remaining>
std::vector<Array> arrays_in(Remaining remaining, const char* what) {
  std::vector<Array> arrays(remaining.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    auto given = remaining.template get<ffi::AnyBuffer>(i);
    if (!given.has_value()) throw InvalidArgument(given.error().message());
    const ffi::AnyBuffer buffer = unwrapped(given.value());
    const auto* type = std::find(kXlaTypes, std::end(kXlaTypes), buffer.element_type());
    if (type == std::end(kXlaTypes)) {
      throw InvalidArgument("there is no kernel for the dtype of " + (what + std::to_string(i)));
    }
    const auto sizes = buffer.dimensions();
    arrays[i] = {DType(type - kXlaTypes), Shape(sizes.begin(), sizes.end()), buffer.untyped_data()};
  }
  return arrays;
}

template <typename T>
bool read(const ffi::Dictionary& attributes, std::string_view name, T& value) {
  const auto found = attributes.get<T>(name);
  if (found.has_value()) value = found.value();
  return found.has_value();
}

bool read(const ffi::Dictionary& attributes, std::string_view name, Shape& value) {
  const auto found = attributes.get<ffi::Span<const int64_t>>(name);
  if (found.has_value()) value.assign(found.value().begin(), found.value().end());
  return found.has_value();
}

}  // namespace

Call decode(const Signature& signature, ffi::RemainingArgs operands, ffi::RemainingRets results,
            const ffi::Dictionary& attributes) {
  const auto find = [&attributes](std::string_view name, Attribute& value) {
    // Asking for an attribute that is absent would take a microsecond, to word the error.
    return attributes.contains(name) &&
           std::visit([&](auto& held) { return read(attributes, name, held); }, value);
  };
  return {signature, find, arrays_in(operands, "operand "), arrays_in(results, "result ")};
}

}  // namespace jmo
