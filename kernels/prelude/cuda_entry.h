// The __global__ function that wraps any family's MSL entry point under CUDA. It passes the
// arguments that Metal supplies through attributes, in the order that csrc/gpu/launch.h describes.
// The host defines CUDA_KERNEL_NAME, kMaxBuffers, kThreads and kGroupsAtOnce.

namespace cuda_entry {

struct Buffer {
  void* address;

  template <typename T>
  inline operator T*() const {
    return static_cast<T*>(address);
  }
};

struct Buffers {
  Buffer at[kMaxBuffers];
};

template <typename Function>
struct Signature;

template <typename First, typename... Rest>
struct Signature<void(const First&, Rest...)> {
  using Constants = First;
  static constexpr int buffers = sizeof...(Rest) - 4;
};

using Entry = Signature<decltype(KERNEL_NAME)>;

// Calls the entry point. Each level of the recursion adds one buffer to the arguments, until they
// are all that the entry point declares.
template <typename... Taken>
inline void call(const Entry::Constants& constants, const Buffers& buffers, Taken... taken) {
  extern __shared__ __align__(1024) uchar shared[];
  if constexpr (sizeof...(Taken) < Entry::buffers) {
    call(constants, buffers, taken..., buffers.at[sizeof...(Taken)]);
  } else {
    KERNEL_NAME(constants, taken..., shared, blockIdx.x, threadIdx.x / 32, threadIdx.x % 32);
  }
}

}  // namespace cuda_entry

// No buffer is marked __restrict__, because a result may overwrite an operand.
extern "C" __global__ void __launch_bounds__(kThreads, kGroupsAtOnce)
    CUDA_KERNEL_NAME(const __grid_constant__ cuda_entry::Entry::Constants constants,
                     const __grid_constant__ cuda_entry::Buffers buffers) {
  cuda_entry::call(constants, buffers);
}
