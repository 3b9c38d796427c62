// Gives entry.metal what Metal gives it through attributes.

// The planner counts on 1024 threads a multiprocessor for kernels that loop. Given that bound, the
// compiler also spends the registers that it leaves on loads in flight.
//
// The input and the output are not restricted, since a softmax may overwrite its input.
extern "C" __global__ void __launch_bounds__(jmo::Config::threads,
                                             jmo::Config::resident ? 0
                                                                   : 1024 / jmo::Config::threads)
    CUDA_KERNEL_NAME(const uchar* input, const uchar* __restrict__ tangent,
                     const uchar* __restrict__ mask, const float* __restrict__ scale,
                     const int* __restrict__ lengths, const uint* __restrict__ settings,
                     uchar* output, uchar* __restrict__ index, uchar* __restrict__ workspace,
                     const __grid_constant__ Params params) {
  extern __shared__ __align__(16) uchar shared[];
  KERNEL_NAME(input, tangent, mask, scale, lengths, settings, output, index, workspace, params,
              shared, blockIdx.x, threadIdx.x / 32, threadIdx.x % 32);
}
