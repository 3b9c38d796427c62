// Gives any family's entry point what Metal gives it through attributes: see csrc/gpu/launch.h. The
// host defines CUDA_KERNEL_NAME, kMaxBuffers, kThreads and kGroupsAtOnce.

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

// Takes one more buffer each time, until it has all that the entry point declares.
template <typename... Taken>
inline void call(const Entry::Constants& constants, const Buffers& buffers, Taken... taken) {
  extern __shared__ __align__(16) uchar shared[];
  if constexpr (sizeof...(Taken) < Entry::buffers) {
    call(constants, buffers, taken..., buffers.at[sizeof...(Taken)]);
  } else {
    KERNEL_NAME(constants, taken..., shared, blockIdx.x, threadIdx.x / 32, threadIdx.x % 32);
  }
}

}  // namespace cuda_entry

// No buffer is restricted, since a result may overwrite an operand.
extern "C" __global__ void __launch_bounds__(kThreads, kGroupsAtOnce)
    CUDA_KERNEL_NAME(const __grid_constant__ cuda_entry::Entry::Constants constants,
                     const __grid_constant__ cuda_entry::Buffers buffers) {
  cuda_entry::call(constants, buffers);
}
