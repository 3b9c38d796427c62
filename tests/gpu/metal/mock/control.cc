#include "tests/gpu/metal/mock/control.h"

#include <mutex>
#include <utility>

#include "tests/gpu/metal/mock/buffer.h"
#include "tests/gpu/metal/mock/object.h"

namespace metal_mock {
namespace {

struct State {
  std::mutex mutex;
  Settings settings;
  uint64_t dispatches = 0;
  std::vector<std::string> violations;
};

State& state() {
  static auto* instance = new State;
  return *instance;
}

thread_local std::vector<std::string> thread_violations;

// Ends each item with an ASCII record separator. The result is valid until the thread's next call.
const char* joined(const std::vector<std::string>& items) {
  thread_local std::string text;
  text.clear();
  for (const std::string& item : items) text += item + '\x1e';
  return text.c_str();
}

}  // namespace

Settings settings() {
  const std::lock_guard lock(state().mutex);
  return state().settings;
}

uint64_t next_seed() {
  const std::lock_guard lock(state().mutex);
  return state().settings.seed + state().dispatches++;
}

void violation(const std::string& message) {
  thread_violations.push_back(message);
  const std::lock_guard lock(state().mutex);
  state().violations.push_back(message);
}

bool require(bool holds, const std::string& message) {
  if (!holds) violation(message);
  return holds;
}

std::vector<std::string> take_thread_violations() { return std::exchange(thread_violations, {}); }

extern "C" {

void metal_mock_get_settings(Settings* out) { *out = settings(); }

void metal_mock_set_settings(const Settings* in) {
  const std::lock_guard lock(state().mutex);
  state().settings = *in;
  state().dispatches = 0;
}

const char* metal_mock_take_violations() {
  const std::lock_guard lock(state().mutex);
  return joined(std::exchange(state().violations, {}));
}

void metal_mock_start_call() { set_host_arrays({}); }

const char* metal_mock_live_objects() { return joined(Object::live_classes()); }

}  // extern "C"

}  // namespace metal_mock
