#include "tests/gpu/metal/mock/foundation.h"

#include <tuple>

#include "tests/gpu/metal/mock/control.h"
#include "tests/gpu/metal/mock/library.h"

namespace metal_mock {
namespace {

class StringClass : public Object {
 public:
  StringClass() : Object(kClass) {}

 private:
  String* with_c_string(const char* text, size_t /*encoding*/) {
    return autoreleased(new String(text));
  }

  static const Class kClass;
};

const Class StringClass::kClass = {
    "Class", {method<&StringClass::with_c_string>("stringWithCString:encoding:")}};

// One object serves as both the NSProcessInfo class and its only instance.
class ProcessInfo : public Object {
 public:
  ProcessInfo() : Object(kClass) {}

 private:
  struct Version {
    uint64_t major, minor, patch;
  };

  bool is_at_least(Version version) {
    return std::tuple(settings().macos_version, 0u, 0u) >=
           std::tuple(version.major, version.minor, version.patch);
  }

  static const Class kClass;
};

const Class ProcessInfo::kClass = {
    "Class",
    {method<&Object::init>("processInfo"),
     method<&ProcessInfo::is_at_least>("isOperatingSystemAtLeastVersion:")}};

}  // namespace

Object* find_class(std::string_view name) {
  static const auto* classes = new std::map<std::string_view, Object*>{
      {"NSAutoreleasePool", new Allocator<AutoreleasePool>},
      {"NSProcessInfo", new ProcessInfo},
      {"NSString", new StringClass},
      {"MTLCompileOptions", new Allocator<CompileOptions>},
  };
  const auto found = classes->find(name);
  return found == classes->end() ? nullptr : found->second;
}

const Class String::kClass = {"NSString", {method<&String::utf8>("UTF8String")}};

String::String(std::string text) : Object(kClass), text_(std::move(text)) {}

const Class Error::kClass = {"NSError", {method<&Error::description>("localizedDescription")}};

Error::Error(std::string description)
    : Object(kClass), description_(new String(std::move(description))) {}

std::nullptr_t fail_with(Error** error, const std::string& description) {
  if (error) *error = autoreleased(new Error(description));
  return nullptr;
}

const Class Array::kClass = {
    "NSArray", {method<&Array::count>("count"), method<&Array::at>("objectAtIndex:")}};

Array::Array(std::vector<Ref<Object>> items) : Object(kClass), items_(std::move(items)) {}

Object* Array::at(size_t index) {
  return require(index < items_.size(), "an index beyond an NSArray") ? items_[index].get()
                                                                      : nullptr;
}

}  // namespace metal_mock
