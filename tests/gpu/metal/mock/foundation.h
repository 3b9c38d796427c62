// The classes of Apple's Foundation framework that the runtime uses.
#pragma once

#include <string>
#include <vector>

#include "tests/gpu/metal/mock/object.h"

namespace metal_mock {

class String : public Object {
 public:
  explicit String(std::string text);
  const std::string& text() const { return text_; }

 private:
  const char* utf8() { return text_.c_str(); }

  static const Class kClass;
  std::string text_;
};

class Error : public Object {
 public:
  explicit Error(std::string description);

 private:
  String* description() { return description_.get(); }

  static const Class kClass;
  Ref<String> description_;
};

// Stores an error through an `NSError**`, unless that is null, and returns nil as a failed call
// does.
std::nullptr_t fail_with(Error** error, const std::string& description);

class Array : public Object {
 public:
  explicit Array(std::vector<Ref<Object>> items);

 private:
  size_t count() { return items_.size(); }
  Object* at(size_t index);

  static const Class kClass;
  std::vector<Ref<Object>> items_;
};

}  // namespace metal_mock
