// Runs the CPU kernels without Python or XLA, so that they can be tested under qemu or a sanitizer.
// The program serves calls from standard input until the input ends. driver.py writes the calls.
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "csrc/core/counters.h"
#include "csrc/core/error.h"
#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/planners.h"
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

Attribute receive_attribute() {
  const auto type = receive_sequence<std::string>();
  if (type == "bool") return receive() != 0;
  if (type == "int") return receive();
  if (type == "float") return receive<double>();
  return receive_sequence<Shape>();
}

void send(const void* data, int64_t bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes > 0) std::fwrite(data, 1, bytes, stdout);
}

// An array that is read from standard input. It ends where its allocation ends, so that ASan sees
// an overrun, and it starts one element into the allocation, so that it is not aligned for vectors.
struct Owned {
  DType dtype = dtype_named(receive_sequence<std::string>());
  Shape shape = receive_sequence<Shape>();
  std::vector<char> memory = std::vector<char>(info(dtype).bytes + receive());

  Owned() { receive(data(), bytes()); }
  char* data() { return memory.data() + info(dtype).bytes; }
  size_t bytes() const { return memory.size() - info(dtype).bytes; }
};

std::vector<Array> views(std::vector<Owned>& arrays) {
  std::vector<Array> all;
  for (Owned& array : arrays) all.push_back({array.dtype, array.shape, array.data()});
  return all;
}

// Returns the events that were counted since `before`, as one of the callers caused them.
std::string new_events(std::map<std::string, uint64_t> before, uint64_t callers) {
  std::string events;
  for (const auto& [event, total] : counts()) {
    for (uint64_t i = before[event]; i < total; i += callers) events += event;
  }
  return events;
}

// Makes one call from several threads at once. The callers share the inputs and the pool.
void run_and_reply(const cpu::ThreadPool& pool, size_t callers) {
  const auto target = receive_sequence<std::string>(), op = receive_sequence<std::string>();
  std::map<std::string, Attribute> values = {{"op", std::string_view(op)}};
  for (int64_t count = receive(); count > 0; --count) {
    const auto name = receive_sequence<std::string>();
    values[name] = receive_attribute();
  }
  const Attributes attributes = attributes_in(values);
  cpu::override_fusing(receive() != 0);
  std::vector<Owned> operands(receive());
  std::vector<std::vector<Owned>> results(callers, std::vector<Owned>(receive()));
  const auto call = [&](size_t caller) {
    for_each_family([&](auto family) {
      using P = typename decltype(family)::Problem;
      if (P::kSignature.target != target) return;
      Call call(P::kSignature, attributes, views(operands), views(results[caller]));
      call.fuses = cpu::fuses;
      const P problem(call);
      cpu::run(cpu::plan(problem), call, pool);
    });
  };

  const auto before = counts();
  std::vector<std::thread> others;
  for (size_t caller = 1; caller < callers; ++caller) others.emplace_back(call, caller);
  std::string refusal;
  try {
    call(0);
  } catch (const InvalidArgument& error) {
    refusal = std::string("refused: ") + error.what();
  }
  for (std::thread& other : others) other.join();
  const std::string events = new_events(before, callers) + refusal;
  send(events.data(), events.size());
  for (size_t i = 0; i < results[0].size(); ++i) {
    for (const std::vector<Owned>& other : results) {
      if (other[i].memory != results[0][i].memory) throw std::logic_error("two callers differ");
    }
    send(results[0][i].data(), results[0][i].bytes());
  }
}

void serve() {
  const int64_t threads = receive(), delayed = receive(), callers = receive();
  Pool pool(threads - 1, delayed);  // The caller is the remaining thread.
  run_and_reply({threads, [&](auto task) { pool.schedule(std::move(task)); }}, callers);
  // The call's buffers are freed by now, so ASan catches a delayed task that touches them.
  const int64_t scheduled = pool.finish();
  send(&scheduled, sizeof scheduled);
  std::fflush(stdout);
}

}  // namespace
}  // namespace jmo

// Without an argument, the program lists the instruction sets that the processor has. Given one of
// them, it serves calls with that instruction set.
int main(int argc, char** argv) {
  if (argc < 2) {
    for (const std::string& name : jmo::cpu::instruction_sets()) std::puts(name.c_str());
    return 0;
  }
  jmo::cpu::use_instruction_set(argv[1]);
  while (std::ungetc(std::getchar(), stdin) != EOF) jmo::serve();
}
