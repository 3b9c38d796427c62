#include "tests/gpu/metal/mock/object.h"

#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <thread>
#include <unordered_map>

#include "tests/gpu/metal/mock/control.h"

namespace metal_mock {
namespace {

struct Birth {
  uint64_t number;
  std::thread::id thread;
};

struct Registry {
  std::mutex mutex;
  uint64_t made = 0;
  std::unordered_map<const Object*, Birth> live;
};

Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

thread_local std::vector<AutoreleasePool*> pools;

uintptr_t return_nil() { return 0; }

}  // namespace

Class::Class(const char* name, Methods own) : name(name), methods(std::move(own)) {
  methods.insert({method<&Object::init>("init"), method<&Object::retain>("retain"),
                  method<&Object::release>("release"),
                  method<&Object::autorelease>("autorelease")});
}

void* Object::operator new(size_t bytes) {
  constexpr size_t kChunkBytes = 1 << 20;
  thread_local void* next = nullptr;
  thread_local size_t left = 0;
  if (!std::align(alignof(std::max_align_t), bytes, next, left)) {
    const size_t size = std::max(bytes, kChunkBytes);
    void* chunk = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (chunk == MAP_FAILED) throw std::bad_alloc();
    next = chunk;
    left = size;
  }
  left -= bytes;
  return std::exchange(next, static_cast<std::byte*>(next) + bytes);
}

Object::Object(const Class& type) : type_(type) {
  const std::lock_guard lock(registry().mutex);
  registry().live[this] = {registry().made++, std::this_thread::get_id()};
}

Object::~Object() {
  const std::lock_guard lock(registry().mutex);
  registry().live.erase(this);
}

Object* Object::retain() {
  ++references_;
  return this;
}

void Object::release() {
  if (require(is_live(this), "an object is released once too often") && --references_ == 0) {
    delete this;
  }
}

Object* Object::autorelease() {
  if (require(!pools.empty(), std::string(type_.name) + " is autoreleased with no pool in place")) {
    pools.back()->objects_.push_back(this);
  }
  return this;
}

bool Object::is_live(const Object* object) {
  const std::lock_guard lock(registry().mutex);
  return registry().live.count(object);
}

std::vector<std::string> Object::live_classes() {
  const std::lock_guard lock(registry().mutex);
  std::vector<std::string> names;
  for (const auto& [object, birth] : registry().live) names.push_back(object->type_.name);
  return names;
}

uint64_t Object::next_number() {
  const std::lock_guard lock(registry().mutex);
  return registry().made;
}

std::vector<const Object*> Object::made_here_since(uint64_t number) {
  const std::lock_guard lock(registry().mutex);
  std::vector<const Object*> objects;
  for (const auto& [object, birth] : registry().live) {
    if (birth.number >= number && birth.thread == std::this_thread::get_id()) {
      objects.push_back(object);
    }
  }
  return objects;
}

static const Class& pool_class() {
  static const auto* type = new Class("NSAutoreleasePool", {method<&Object::release>("drain")});
  return *type;
}

AutoreleasePool::AutoreleasePool() : Object(pool_class()) { pools.push_back(this); }

AutoreleasePool::~AutoreleasePool() {
  require(!pools.empty() && pools.back() == this,
          "an autorelease pool is drained out of order, or on another thread");
  pools.erase(std::remove(pools.begin(), pools.end(), this), pools.end());
  std::for_each(objects_.rbegin(), objects_.rend(), Release());
}

extern "C" {

// metal-cpp passes only string literals, so a name needs no copy to serve as its own selector.
Selector sel_registerName(const char* name) { return name; }
Object* objc_lookUpClass(const char* name) { return find_class(name); }
Object* objc_getProtocol(const char*) { return nullptr; }

// objc_msgSend, in message_send.S, calls this to find the method.
[[gnu::visibility("hidden")]] Implementation metal_mock_look_up(Object* receiver,
                                                                Selector selector) {
  if (receiver && require(Object::is_live(receiver),
                          std::string(selector) + " is sent to a deallocated object")) {
    const Class& type = receiver->type();
    const auto found = type.methods.find(selector);
    if (found != type.methods.end()) return found->second;
    violation(std::string(type.name) + " does not recognise the selector " + selector);
  }
  return reinterpret_cast<Implementation>(return_nil);
}

}  // extern "C"

}  // namespace metal_mock
