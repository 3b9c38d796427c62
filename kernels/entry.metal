// The one entry point. The host puts two definitions before it: jmo::Kernel, the specialisation to
// run, and KERNEL_NAME, which profilers show.

[[kernel]] void KERNEL_NAME(
    const device uchar* input [[buffer(0)]], const device uchar* tangent [[buffer(1)]],
    const device uchar* mask [[buffer(2)]], const device float* scale [[buffer(3)]],
    const device int* lengths [[buffer(4)]], const device uint* settings [[buffer(5)]],
    device uchar* output [[buffer(6)]], device uchar* index [[buffer(7)]],
    device uchar* workspace [[buffer(8)]], constant Params& params [[buffer(9)]],
    threadgroup uchar* shared [[threadgroup(0)]], uint group [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simd_lane [[thread_index_in_simdgroup]]) {
  const jmo::Memory memory = {input,    tangent, mask,  scale,     lengths,
                              settings, output,  index, workspace, shared};
  // Metal does not promise how thread indices fall into SIMD groups, so number threads ourselves.
  jmo::Kernel::run(memory, params, params.first_group + group, simdgroup * 32 + simd_lane);
}
