// As much of the Objective-C runtime as metal-cpp needs: messages, reference counts and pools.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace metal_mock {

using Selector = const char*;
using Implementation = void (*)();

struct Class {
  using Methods = std::map<std::string_view, Implementation>;

  Class(const char* name, Methods methods);

  const char* name;
  Methods methods;
};

class Object {
 public:
  explicit Object(const Class& type);
  Object(const Object&) = delete;
  virtual ~Object();

  // Addresses are never reused, so that a message to a dead object is always caught. They do
  // not come from malloc, where the soak would take them for a leak in the runtime.
  static void* operator new(size_t bytes);
  static void operator delete(void*) {}

  const Class& type() const { return type_; }

  Object* init() { return this; }
  Object* retain();
  void release();
  Object* autorelease();

  static bool is_live(const Object* object);
  static std::vector<std::string> live_classes();

  // Objects are numbered as they are made. These are the live ones that this thread has made.
  static uint64_t next_number();
  static std::vector<const Object*> made_here_since(uint64_t number);

 private:
  const Class& type_;
  std::atomic<int> references_ = 1;
};

// One object's hold on another.
struct Release {
  void operator()(Object* object) const { object->release(); }
};

template <class T>
using Ref = std::unique_ptr<T, Release>;

template <class T>
Ref<T> retained(T* object) {
  if (object) object->retain();
  return Ref<T>(object);
}

template <class T>
T* autoreleased(T* object) {
  object->autorelease();
  return object;
}

// Gives a member function the signature that objc_msgSend jumps to.
template <auto member>
struct Method;

template <class Self, class Result, class... Arguments, Result (Self::*member)(Arguments...)>
struct Method<member> {
  static Result call(Object* self, Selector, Arguments... arguments) {
    return (static_cast<Self*>(self)->*member)(arguments...);
  }
};

template <auto member>
Class::Methods::value_type method(std::string_view selector) {
  return {selector, reinterpret_cast<Implementation>(&Method<member>::call)};
}

// The receiver of a class's own messages, such as `alloc`. It is null for a class that the mock
// lacks, as objc_lookUpClass gives for one that the system lacks.
Object* find_class(std::string_view name);

template <class T>
class Allocator : public Object {
 public:
  Allocator() : Object(type()) {}

 private:
  static const Class& type() {
    static const auto* type = new Class("Class", {method<&Allocator::alloc>("alloc")});
    return *type;
  }

  Object* alloc() { return new T; }
};

class AutoreleasePool : public Object {
 public:
  AutoreleasePool();
  ~AutoreleasePool() override;

 private:
  friend Object;
  std::vector<Object*> objects_;
};

}  // namespace metal_mock
