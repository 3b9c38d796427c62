// Runs the CPU kernels without Python or XLA, so that they can be tested under an emulator or a
// sanitizer. It serves calls from standard input until that ends: see driver.py for the format.
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <thread>

#include "csrc/core/counters.h"
#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/runtime.h"
#include "tests/cpu/pool.h"

namespace jmo {
namespace {

void receive(void* data, size_t bytes) {
  if (std::fread(data, 1, bytes, stdin) != bytes) throw std::runtime_error("the call is cut short");
}

template <class T = int64_t>
T receive() {
  T value;
  receive(&value, sizeof value);
  return value;
}

template <class Sequence>
Sequence receive_sequence() {
  Sequence items(receive(), 0);
  for (auto& item : items) item = receive<typename Sequence::value_type>();
  return items;
}

std::optional<Shape> receive_side() {
  if (!receive()) return std::nullopt;
  return receive_sequence<Shape>();
}

void send(const void* data, int64_t bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes > 0) std::fwrite(data, 1, bytes, stdout);
}

Problem receive_problem() {
  Problem problem;
  problem.op = op_named(receive_sequence<std::string>());
  for (DType* dtype : {&problem.input, &problem.output, &problem.index}) {
    *dtype = dtype_named(receive_sequence<std::string>());
  }
  problem.correction = receive<double>();
  if (const int64_t byte = receive(); byte >= 0) problem.byte = byte;
  problem.fused = receive();
  const auto shape = receive_sequence<Shape>();
  const auto axes = receive_sequence<Shape>();
  set_shapes(problem, shape, axes,
             {receive_side(), receive_side(), receive_side(), receive_side()});
  check_dtypes(problem);
  return problem;
}

// Ends with its allocation, and starts one element in so that it is not aligned.
struct Array {
  size_t element = 0;
  std::vector<char> memory;

  Buffer buffer() {
    return memory.empty() ? Buffer() : Buffer{&memory[element], memory.size() - element};
  }
};

Array receive_array() {
  Array array;
  array.element = receive();
  if (const size_t bytes = receive()) {
    array.memory.resize(array.element + bytes);
    receive(array.buffer().data, bytes);
  }
  return array;
}

// The events that have been counted since `before`, each once.
std::string new_events(std::map<std::string, uint64_t> before, uint64_t callers) {
  std::string events;
  for (const auto& [event, total] : counts()) {
    for (uint64_t i = before[event]; i < total; i += callers) events += event;
  }
  return events;
}

// Several callers make the call at once. They share its inputs and the pool.
void run_and_reply(const cpu::ThreadPool& pool, size_t callers) {
  const Problem problem = receive_problem();
  std::array<Array, kWorkspace> arrays;
  Buffers shared;
  for (size_t slot = 0; slot < kWorkspace; ++slot) {
    arrays[slot] = receive_array();
    shared[slot] = arrays[slot].buffer();
  }
  std::vector<Array> values(callers, arrays[kOutput]), positions(callers, arrays[kIndex]);
  const auto call = [&](size_t caller) {
    Buffers buffers = shared;
    buffers[kOutput] = values[caller].buffer();
    buffers[kIndex] = positions[caller].buffer();
    cpu::run(problem, buffers, pool);
  };

  const auto before = counts();
  std::vector<std::thread> others;
  for (size_t caller = 1; caller < callers; ++caller) others.emplace_back(call, caller);
  call(0);
  for (std::thread& other : others) other.join();
  const std::string events = new_events(before, callers);
  send(events.data(), events.size());
  for (std::vector<Array>* results : {&values, &positions}) {
    for (const Array& result : *results) {
      if (result.memory != results->front().memory) throw std::logic_error("two callers differ");
    }
    const Buffer buffer = results->front().buffer();
    send(buffer.data, buffer.bytes);
  }
}

void serve() {
  const int64_t threads = receive(), late = receive(), callers = receive();
  Pool pool(threads - 1, late);  // one caller asks for no more
  run_and_reply({threads, [&](auto task) { pool.schedule(std::move(task)); }}, callers);
  const int64_t scheduled = pool.finish();  // the problem and its buffers are gone by now
  send(&scheduled, sizeof scheduled);
  std::fflush(stdout);
}

}  // namespace
}  // namespace jmo

// With no argument, lists the instruction sets. With one of them, serves calls on it.
int main(int argc, char** argv) {
  if (argc < 2) {
    for (const std::string& name : jmo::cpu::instruction_sets()) std::puts(name.c_str());
    return 0;
  }
  jmo::cpu::use_instruction_set(argv[1]);
  while (std::ungetc(std::getchar(), stdin) != EOF) jmo::serve();
}
