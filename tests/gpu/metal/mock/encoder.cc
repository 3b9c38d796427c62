#include "tests/gpu/metal/mock/encoder.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <string>
#include <string_view>

#include "tests/gpu/metal/mock/control.h"

namespace metal_mock {
namespace {

// Section 5.2 of the MSL specification forbids a kernel's buffers to overlap, even if the kernel
// only reads them.
bool has_no_aliases(const emulator::Dispatch& dispatch) {
  for (size_t i = 0; i < dispatch.spans.size(); ++i) {
    const emulator::Parameter& parameter = dispatch.kernel->parameters[i];
    const emulator::Span& span = dispatch.spans[i];
    for (const emulator::Span& other : dispatch.spans) {
      if (&other == &span || !span.data || !other.data) continue;
      if (span.data < other.data + other.size && other.data < span.data + span.size) {
        violation(std::string("the parameter ") + parameter.name + " aliases another");
        return false;
      }
    }
  }
  return true;
}

}  // namespace

const Class Encoder::kClass = {
    "MTLComputeCommandEncoder",
    {method<&Encoder::set_pipeline>("setComputePipelineState:"),
     method<&Encoder::set_buffer>("setBuffer:offset:atIndex:"),
     method<&Encoder::set_bytes>("setBytes:length:atIndex:"),
     method<&Encoder::set_threadgroup_length>("setThreadgroupMemoryLength:atIndex:"),
     method<&Encoder::dispatch>("dispatchThreadgroups:threadsPerThreadgroup:"),
     method<&Encoder::end>("endEncoding")}};

Encoder::~Encoder() { require(!commands_, "an encoder is released without endEncoding"); }

bool Encoder::is_open() const {
  return require(commands_ != nullptr, "an encoder is used after endEncoding");
}

bool Encoder::can_set(size_t index) const {
  return is_open() && require(index < kSlots, "an index is beyond the argument table");
}

void Encoder::set_pipeline(Pipeline* pipeline) {
  if (is_open() && require(is_live(pipeline), "a pipeline is nil or deallocated")) {
    pipeline_ = retained(pipeline);
  }
}

void Encoder::set_buffer(Buffer* buffer, size_t offset, size_t index) {
  if (can_set(index) && require(is_live(buffer), "a buffer is nil or deallocated") &&
      require(offset < buffer->length(), "an offset is beyond its buffer")) {
    bindings_[index] = {retained(buffer), offset};
  }
}

void Encoder::set_bytes(const void* bytes, size_t length, size_t index) {
  if (can_set(index) && require(length <= 4096, "setBytes is given more than 4 KiB")) {
    bindings_[index] = {Ref<Buffer>(Buffer::holding(bytes, length)), 0};
  }
}

void Encoder::set_threadgroup_length(size_t length, size_t index) {
  if (can_set(index) && require(length % 16 == 0, "a threadgroup length is no multiple of 16")) {
    threadgroup_lengths_[index] = length;
  }
}

void Encoder::end() {
  if (!is_open()) return;
  commands_->end_encoding();
  commands_.reset();
}

bool Encoder::is_valid_grid(Size groups, Size threads) const {
  const size_t bound = std::reduce(threadgroup_lengths_.begin(), threadgroup_lengths_.end());
  // Shader validation is reported to use up to twice the threadgroup memory.
  const size_t copies = std::getenv("MTL_SHADER_VALIDATION") ? 2 : 1;
  const size_t shared = pipeline_->static_threadgroup_bytes() + bound * copies;
  return require(groups.width && threads.width, "a dispatch is empty") &&
         require(threads.width <= pipeline_->max_threads(),
                 "a group exceeds the pipeline's maxTotalThreadsPerThreadgroup") &&
         require(groups.width <= UINT32_MAX / threads.width, "a grid has 2^32 threads or more") &&
         require(shared <= kThreadgroupBytes, "threadgroup memory exceeds 32 KiB") &&
         require(groups.height == 1 && groups.depth == 1 && threads.height == 1 &&
                     threads.depth == 1 && threads.width % emulator::kLanes == 0,
                 "the emulator runs only one-dimensional grids of whole SIMD groups");
}

std::optional<emulator::Span> Encoder::span_for(const emulator::Parameter& parameter) const {
  const auto check = [&](bool holds, const char* fault) {
    return require(holds, std::string("the parameter ") + parameter.name + " " + fault);
  };
  const std::string_view space = parameter.space;
  if (space.empty()) return emulator::Span{};
  if (space == "threadgroup") {
    const size_t length = threadgroup_lengths_[parameter.index];
    if (!check(length >= parameter.size, "has no threadgroup memory")) return {};
    return emulator::Span{nullptr, length, nullptr};
  }

  const auto& [buffer, offset] = bindings_[parameter.index];
  const size_t alignment = space == "constant" ? 256 : parameter.alignment;
  if (!check(buffer != nullptr, "has no buffer") ||
      !check(offset % alignment == 0, "is bound at a misaligned offset") ||
      !check(buffer->length() - offset >= parameter.size, "is larger than what is bound to it")) {
    return {};
  }
  emulator::Span span = buffer->span(offset);
  // When several parameters are bound to one buffer, each ends where the next one begins.
  for (const Binding& other : bindings_) {
    if (other.buffer == buffer && other.offset > offset) {
      span.size = std::min(span.size, other.offset - offset);
    }
  }
  return span;
}

void Encoder::dispatch(Size groups, Size threads) {
  if (!is_open()) return;
  if (!require(pipeline_ != nullptr, "a dispatch has no pipeline") ||
      !is_valid_grid(groups, threads)) {
    return commands_->spoil();
  }
  emulator::Dispatch dispatch;
  dispatch.kernel = &pipeline_->kernel();
  dispatch.groups = groups.width;
  dispatch.threads = threads.width;
  dispatch.seed = next_seed();
  dispatch.fuel = settings().fuel;
  if (settings().row_major_matrices) dispatch.matrix_layout = emulator::MatrixLayout::kRowMajor;
  for (unsigned i = 0; i < dispatch.kernel->parameter_count; ++i) {
    const auto span = span_for(dispatch.kernel->parameters[i]);
    if (!span) return commands_->spoil();
    dispatch.spans.push_back(*span);
  }
  if (!has_no_aliases(dispatch)) return commands_->spoil();
  for (const Binding& binding : bindings_) {
    if (binding.buffer) commands_->use(binding.buffer.get());
  }
  commands_->add([dispatch] { emulator::run(dispatch); });
}

}  // namespace metal_mock
