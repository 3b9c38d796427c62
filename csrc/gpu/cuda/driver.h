// Binds the CUDA driver's library at run time.
#pragma once

#include <stdexcept>
#include <string>

#include "csrc/gpu/cuda/library.h"

namespace jmo::gpu::cuda {

// The functions of libcuda that we call. Contexts, modules, functions and streams are opaque
// pointers.
struct Driver {
  // These constants are values of CUdevice_attribute and CUfunction_attribute.
  static constexpr int kComputeMajor = 75;
  static constexpr int kComputeMinor = 76;
  static constexpr int kSharedBytesOptIn = 97;
  static constexpr int kFunctionDynamicSharedBytes = 8;

  Library library{"libcuda.so.1"};
  int (*version)(int*) = library["cuDriverGetVersion"];
  int (*error_string)(int, const char**) = library["cuGetErrorString"];
  int (*stream_context)(void*, void**) = library["cuStreamGetCtx"];
  int (*push_context)(void*) = library["cuCtxPushCurrent_v2"];
  int (*pop_context)(void**) = library["cuCtxPopCurrent_v2"];
  int (*context_device)(int*) = library["cuCtxGetDevice"];
  int (*device_attribute)(int*, int, int) = library["cuDeviceGetAttribute"];
  int (*load_module)(void**, const void*) = library["cuModuleLoadData"];
  int (*module_function)(void**, void*, const char*) = library["cuModuleGetFunction"];
  int (*set_function_attribute)(void*, int, int) = library["cuFuncSetAttribute"];
  int (*launch)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
                void** arguments, void** extra) = library["cuLaunchKernel"];
  int (*fill_bytes)(void* data, unsigned char byte, size_t count,
                    void* stream) = library["cuMemsetD8Async"];

  void check(int status, const char* doing) const {
    if (status == 0) return;
    const char* text = nullptr;
    error_string(status, &text);
    throw std::runtime_error(std::string("CUDA failed ") + doing + ": " +
                             (text ? text : "error " + std::to_string(status)));
  }
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace jmo::gpu::cuda
