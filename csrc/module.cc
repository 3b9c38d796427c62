// The extension. It is private to the Python package and its tests.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "csrc/core/counters.h"
#include "csrc/core/error.h"
#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/runtime.h"
#include "csrc/cuda/compiler.h"
#include "csrc/cuda/runtime.h"
#include "csrc/ffi/handlers.h"
#include "csrc/ffi/host.h"
#include "csrc/metal/runtime.h"
#include "csrc/plan/source.h"

namespace jmo {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

nb::dict handlers() {
  const auto capsule = [](XLA_FFI_Handler* handler) {
    return nb::capsule(reinterpret_cast<void*>(handler));
  };
  nb::dict by_name;
  for (const Target& target : targets()) {
    nb::dict stages;
    stages["initialize"] = capsule(target.cuda_initialize);
    stages["execute"] = capsule(target.cuda_execute);
    nb::dict by_platform;
    by_platform["cpu"] = capsule(target.host);
    by_platform["CUDA"] = stages;
    by_name[target.name] = by_platform;
  }
  return by_name;
}

// Binds `action(implementation, problem, placement)`, with the problem's parts as arguments.
template <typename Action>
void def_for_problem(nb::module_& m, const char* name, Action action) {
  using MaybeShape = const std::optional<Shape>&;
  const auto function =
      [action](const std::string& implementation, const std::string& op, const std::string& dtype,
               const Shape& shape, const Shape& axes, const std::optional<std::string>& output,
               const std::string& index, MaybeShape mask, MaybeShape scale, MaybeShape lengths,
               MaybeShape settings, std::optional<uint8_t> byte, bool aligned, uint64_t workspace) {
        Problem problem;
        problem.op = op_named(op);
        problem.input = dtype_named(dtype);
        problem.output = dtype_named(output.value_or(dtype));
        problem.index = dtype_named(index);
        problem.byte = byte;
        problem.fused = implementation != "cuda" && cpu::fuses(problem.output);
        set_shapes(problem, shape, axes, {mask, scale, lengths, settings});
        check_dtypes(problem);
        if (problem.geometry.elements() == 0) throw InvalidArgument("an empty array has no plan");
        return action(implementation, problem, Placement{aligned, workspace});
      };
  m.def(name, function, "implementation"_a, "op"_a, "dtype"_a, "shape"_a, "axes"_a, nb::kw_only(),
        "output"_a = nb::none(), "index"_a = "int32", "mask"_a = nb::none(), "scale"_a = nb::none(),
        "lengths"_a = nb::none(), "settings"_a = nb::none(), "byte"_a = nb::none(),
        "aligned"_a = true, "workspace"_a = UINT64_MAX);
}

Plan plan(const std::string& gpu, const Problem& problem, Placement placement) {
  if (gpu != "metal" && gpu != "cuda") throw InvalidArgument("unknown GPU '" + gpu + "'");
  return make_plan(problem, tuning_for(gpu == "metal" ? Gpu::kApple : Gpu::kNvidia), placement);
}

// What a call on JAX's CPU platform would run, or nothing if it would go to Metal.
std::optional<std::string> cpu_strategy(const std::string& implementation, const Problem& problem,
                                        Placement) {
  if (tries_metal(implementation, problem)) return std::nullopt;
  return cpu::strategy_for(problem);
}

void bind_planner(nb::module_& m) {
  nb::class_<Launch>(m, "Launch")
      .def_ro("groups", &Launch::groups)
      .def_ro("shared_bytes", &Launch::shared_bytes)
      .def_prop_ro("threads", [](const Launch& l) { return l.kernel.threads; })
      .def_prop_ro("first_group", [](const Launch& l) { return l.params.first_group; })
      .def_prop_ro("name", [](const Launch& l) { return kernel_name(l.kernel); })
      .def("metal_source", [](const Launch& l) { return kernel_source(l.kernel, Gpu::kApple); })
      .def("cubin", [](const Launch& l, int architecture) {
        const std::string code = cuda::compile(l.kernel, architecture);
        return nb::bytes(code.data(), code.size());
      });
  nb::class_<Plan>(m, "Plan")
      .def_ro("strategy", &Plan::strategy)
      .def_ro("launches", &Plan::launches)
      .def_ro("workspace_bytes", &Plan::workspace_bytes);
  def_for_problem(m, "plan", plan);
  def_for_problem(m, "cpu_strategy", cpu_strategy);
  nb::class_<OpInfo>(m, "OpInfo")
      .def_ro("inputs", &OpInfo::inputs)
      .def_ro("fields", &OpInfo::fields)
      .def_ro("indexed", &OpInfo::indexed);
  m.def("op_info", [](std::string_view op) { return info(op_named(op)); });
  m.def("override_tuning", override_tuning);
}

}  // namespace

NB_MODULE(_jax_metal_ops, m) {
  m.attr("ffi_api_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.def("handlers", handlers);
  m.def("counts", counts);
  m.def("instruction_sets", cpu::instruction_sets);
  m.def("use_instruction_set", cpu::use_instruction_set);
  m.def("override_fusing", cpu::override_fusing, "answer"_a.none());
  m.def("metal_is_built", metal::is_built);
  m.def("metal_device_name", metal::device_name, nb::call_guard<nb::gil_scoped_release>());
  m.def("cuda_driver_version", cuda::driver_version);
  m.def("use_nvrtc", cuda::use_nvrtc);
  bind_planner(m);
}

}  // namespace jmo
