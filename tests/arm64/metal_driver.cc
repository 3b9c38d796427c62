// Softmax of bfloat16 rows from standard input, through the Metal runtime, the double and the
// emulator. test_metal.py links it, with the one kernel that it needs, for qemu.

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "csrc/metal/runtime.h"
#include "tests/metal/double/buffer.h"
#include "tests/metal/double/control.h"
#include "tests/metal/double/library.h"

const emulator::Kernel& metal_double::compile(const std::string&) { return emulator_kernel; }

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const jmo::Shape shape = {std::stol(argv[1]), std::stol(argv[2])};
  jmo::Problem problem;
  problem.input = problem.output = jmo::DType::kBF16;
  problem.geometry = jmo::make_geometry(shape, {1}, {});

  std::vector<uint16_t> input(problem.geometry.elements()), output(input.size());
  const size_t bytes = input.size() * sizeof(uint16_t);
  if (std::fread(input.data(), 1, bytes, stdin) != bytes) return 2;
  jmo::Buffers buffers;
  buffers[jmo::kInput] = {input.data(), bytes};
  buffers[jmo::kOutput] = {output.data(), bytes};
  metal_double::set_host_arrays({{reinterpret_cast<uint8_t*>(input.data()), bytes},
                                 {reinterpret_cast<uint8_t*>(output.data()), bytes}});
  jmo::metal::run(problem, buffers);

  std::fwrite(output.data(), 1, bytes, stdout);
  for (const std::string& violation : metal_double::take_thread_violations()) {
    std::fprintf(stderr, "%s\n", violation.c_str());
  }
}
