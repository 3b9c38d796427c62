#include "csrc/ffi/handlers.h"

#include <algorithm>
#include <initializer_list>
#include <string>

#include "csrc/core/error.h"
#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cuda/runtime.h"
#include "csrc/ffi/host.h"

namespace jmo {
namespace {

namespace ffi = xla::ffi;

void check_implementation(std::string_view name, std::initializer_list<std::string_view> allowed) {
  if (name == "auto" || std::find(allowed.begin(), allowed.end(), name) != allowed.end()) return;
  throw InvalidArgument("this platform has no implementation '" + std::string(name) + "'");
}

// No exception may cross into XLA.
template <typename Body>
ffi::Error guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const InvalidArgument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_metal_ops: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_metal_ops: ") + error.what());
  }
}

template <Family kFamily>
ffi::Error on_host(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return guarded([&] {
    Call call = decode_call(kFamily, operands, results, attributes);
    check_implementation(call.implementation, {"cpu", "metal"});
    call.problem.fused = cpu::fuses(call.problem.output);
    if (call.problem.geometry.elements() == 0) return;
    run_on_host(call, {pool.num_threads(),
                       [&](std::function<void()> task) { pool.Schedule(std::move(task)); }});
  });
}

template <Family kFamily, auto kAction>
ffi::Error on_cuda(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return guarded([&] {
    const Call call = decode_call(kFamily, operands, results, attributes);
    check_implementation(call.implementation, {"cuda"});
    if (call.problem.geometry.elements() != 0) kAction(call.problem, call.buffers, stream);
  });
}

template <Family kFamily>
XLA_FFI_Error* host_handler(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(on_host<kFamily>)
                                   .release();
  return handler->Call(frame);
}

template <Family kFamily, ffi::ExecutionStage kStage, auto kAction>
XLA_FFI_Error* cuda_handler(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind<kStage>()
          .template Ctx<ffi::PlatformStream<void*>>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To(on_cuda<kFamily, kAction>, {ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

template <Family kFamily>
Target target(const char* name) {
  return {name, host_handler<kFamily>,
          cuda_handler<kFamily, ffi::ExecutionStage::kInitialize, cuda::prepare>,
          cuda_handler<kFamily, ffi::ExecutionStage::kExecute, cuda::run>};
}

}  // namespace

std::vector<Target> targets() {
  return {target<Family::kSoftmax>("jax_metal_ops_softmax"),
          target<Family::kTangent>("jax_metal_ops_softmax_tangent"),
          target<Family::kReduce>("jax_metal_ops_reduce"),
          target<Family::kSample>("jax_metal_ops_sample"),
          target<Family::kFill>("jax_metal_ops_fill")};
}

}  // namespace jmo
