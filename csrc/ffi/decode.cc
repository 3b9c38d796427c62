#include "csrc/ffi/decode.h"

#include <algorithm>

namespace jmo {
namespace {

namespace ffi = xla::ffi;
using Xla = ffi::DataType;

// In the order of DType. Old headers have no names for the last two.
constexpr Xla kXlaTypes[] = {Xla::PRED, Xla::S8,  Xla::S16, Xla::S32, Xla::S64,
                             Xla::U8,   Xla::U16, Xla::U32, Xla::U64, Xla::F16,
                             Xla::BF16, Xla::F32, Xla::F64, Xla{21},  Xla{22}};

Array array_of(ffi::AnyBuffer buffer) {
  const auto* found = std::find(kXlaTypes, std::end(kXlaTypes), buffer.element_type());
  if (found == std::end(kXlaTypes))
    throw InvalidArgument("there is no kernel for an array's dtype");
  const auto sizes = buffer.dimensions();
  return {static_cast<DType>(found - kXlaTypes), Shape(sizes.begin(), sizes.end()),
          buffer.untyped_data()};
}

Array array_of(ffi::Result<ffi::AnyBuffer> buffer) { return array_of(*buffer); }

template <typename Remaining>
std::vector<Array> arrays_in(Remaining remaining) {
  std::vector<Array> arrays(remaining.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    auto buffer = remaining.template get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) throw InvalidArgument(buffer.error().message());
    arrays[i] = array_of(buffer.value());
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
    return std::visit([&](auto& held) { return read(attributes, name, held); }, value);
  };
  return {signature, find, arrays_in(operands), arrays_in(results)};
}

}  // namespace jmo
