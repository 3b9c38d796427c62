// The parts of the Objective-C runtime that metal-cpp needs: messages, reference counts and
// autorelease pools.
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

  // Addresses are never reused, so a message to a deallocated object is always caught. The memory
  // does not come from malloc, because the soak test would then report it as a leak in the runtime.
  static void* operator new(size_t bytes);
  static void operator delete(void*) {}

  const Class& type() const { return type_; }

  Object* init() { return this; }
  Object* retain();
  void release();
  Object* autorelease();

  static bool is_live(const Object* object);
  static std::vector<std::string> live_classes();

  // Objects are numbered in the order of their creation. made_here_since returns the live objects
  // that the calling thread has created, from the given number on.
  static uint64_t next_number();
  static std::vector<const Object*> made_here_since(uint64_t number);

 private:
  const Class& type_;
  std::atomic<int> references_ = 1;
};

// A Ref owns one reference to an object, and releases it when the Ref is destroyed.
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

// Returns the object that receives a class's own messages, such as `alloc`. Like objc_lookUpClass,
// it returns null for an unknown class.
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
