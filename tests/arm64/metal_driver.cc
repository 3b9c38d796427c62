// Reads bfloat16 rows from standard input, and computes their softmax through the Metal runtime,
// the mock and the emulator. test_metal.py links this program with the one kernel that it needs,
// and runs it under qemu.

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "csrc/gpu/metal/runtime.h"
#include "csrc/gpu/plan/planners.h"
#include "tests/gpu/metal/mock/buffer.h"
#include "tests/gpu/metal/mock/control.h"
#include "tests/gpu/metal/mock/library.h"

const emulator::Kernel& metal_mock::compile(const std::string&) { return emulator_kernel; }
std::string emulator::source_lines(const Kernel&, const std::vector<uintptr_t>&) { return "?"; }

using namespace jmo;

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const Shape shape = {std::stol(argv[1]), std::stol(argv[2])};
  const Array array = {DType::kBF16, shape};
  const Attributes attributes = attributes_in({{"op", std::string_view("softmax")},
                                               {"axes", Shape{1}},
                                               {"has_mask", false},
                                               {"has_scale", false},
                                               {"has_lengths", false}});
  const Call call(SoftmaxProblem::kSignature, attributes, {array}, {array, Array()});
  const SoftmaxProblem problem(call);

  std::vector<uint16_t> input(problem.geometry.elements()), output(input.size());
  const size_t bytes = input.size() * sizeof(uint16_t);
  if (std::fread(input.data(), 1, bytes, stdin) != bytes) return 2;
  const gpu::Buffer none = {gpu::Buffer::kOperand, nullptr, 0};
  const gpu::Buffers buffers = {{gpu::Buffer::kOperand, input.data(), bytes},
                                none,
                                none,
                                none,
                                {gpu::Buffer::kResult, output.data(), bytes},
                                {gpu::Buffer::kWorkspace, nullptr, 0}};
  metal_mock::set_host_arrays({{reinterpret_cast<uint8_t*>(input.data()), bytes},
                               {reinterpret_cast<uint8_t*>(output.data()), bytes}});
  const auto planner = [&](const gpu::Limits& limits) {
    return gpu::plan(problem, gpu::tuning_for(gpu::Maker::kApple, limits));
  };
  gpu::metal::run(planner, buffers);

  std::fwrite(output.data(), 1, bytes, stdout);
  for (const std::string& violation : metal_mock::take_thread_violations()) {
    std::fprintf(stderr, "%s\n", violation.c_str());
  }
}
