// Attention's matrix products on Hopper, where four SIMD groups can join in one instruction. That
// reads its factors from threadgroup memory once for all four, and runs in the background. The
// lanes hold the sums as they do in cuda_matrix.h.
#pragma once

namespace jmo {

// Sets 64 x 64 sums to the product of `a` and the transpose of `b`, or adds that to them. Both
// factors lie in threadgroup memory, and have 16 columns.
template <bool IsBF16, bool Adds>
inline void multiply_jointly(float* c, ulong a, ulong b) {
  if constexpr (IsBF16) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "%32, %33, %34, 1, 1, 0, 0;"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
          "+f"(c[7]), "+f"(c[8]), "+f"(c[9]), "+f"(c[10]), "+f"(c[11]), "+f"(c[12]), "+f"(c[13]),
          "+f"(c[14]), "+f"(c[15]), "+f"(c[16]), "+f"(c[17]), "+f"(c[18]), "+f"(c[19]), "+f"(c[20]),
          "+f"(c[21]), "+f"(c[22]), "+f"(c[23]), "+f"(c[24]), "+f"(c[25]), "+f"(c[26]), "+f"(c[27]),
          "+f"(c[28]), "+f"(c[29]), "+f"(c[30]), "+f"(c[31])
        : "l"(a), "l"(b), "n"(int(Adds)));
  } else {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "%32, %33, %34, 1, 1, 0, 0;"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
          "+f"(c[7]), "+f"(c[8]), "+f"(c[9]), "+f"(c[10]), "+f"(c[11]), "+f"(c[12]), "+f"(c[13]),
          "+f"(c[14]), "+f"(c[15]), "+f"(c[16]), "+f"(c[17]), "+f"(c[18]), "+f"(c[19]), "+f"(c[20]),
          "+f"(c[21]), "+f"(c[22]), "+f"(c[23]), "+f"(c[24]), "+f"(c[25]), "+f"(c[26]), "+f"(c[27]),
          "+f"(c[28]), "+f"(c[29]), "+f"(c[30]), "+f"(c[31])
        : "l"(a), "l"(b), "n"(int(Adds)));
  }
}

// Adds the product of `a`, which lies in registers, and 16 rows of `b`.
template <bool IsBF16>
inline void add_jointly(float* c, const uint* a, ulong b) {
  if constexpr (IsBF16) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
          "+f"(c[7]), "+f"(c[8]), "+f"(c[9]), "+f"(c[10]), "+f"(c[11]), "+f"(c[12]), "+f"(c[13]),
          "+f"(c[14]), "+f"(c[15]), "+f"(c[16]), "+f"(c[17]), "+f"(c[18]), "+f"(c[19]), "+f"(c[20]),
          "+f"(c[21]), "+f"(c[22]), "+f"(c[23]), "+f"(c[24]), "+f"(c[25]), "+f"(c[26]), "+f"(c[27]),
          "+f"(c[28]), "+f"(c[29]), "+f"(c[30]), "+f"(c[31])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
          "+f"(c[7]), "+f"(c[8]), "+f"(c[9]), "+f"(c[10]), "+f"(c[11]), "+f"(c[12]), "+f"(c[13]),
          "+f"(c[14]), "+f"(c[15]), "+f"(c[16]), "+f"(c[17]), "+f"(c[18]), "+f"(c[19]), "+f"(c[20]),
          "+f"(c[21]), "+f"(c[22]), "+f"(c[23]), "+f"(c[24]), "+f"(c[25]), "+f"(c[26]), "+f"(c[27]),
          "+f"(c[28]), "+f"(c[29]), "+f"(c[30]), "+f"(c[31])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
}

// OwnProducts, in attention/tiles.h, documents these functions.
template <typename C>
struct JointProducts {
  using M = Matrices<typename C::Element, false, 16>;
  static constexpr int rows = 64;
  static constexpr bool is_bf16 = C::Element::fraction_bits == 7;

  // Describes a factor by its address, the distance between its groups of eight rows, and the code
  // for permuted lines of 128 bytes. Addresses and distances count packs of 16 bytes.
  template <typename View>
  static inline ulong factor(View view, int row, int column) {
    constexpr uint distance = 8 * View::pitch / 16;
    const uint address = shared_address(view.corner) / 16 + View::offset(row, column) / 16;
    return ulong(1u << 30 | distance) << 32 | (address + (distance << 16));
  }

  template <typename Grid>
  static inline void pin(Grid& grid) {
#pragma unroll
    for (auto& block : grid.blocks[0]) {
#pragma unroll
      for (float& sum : block.at) asm volatile("" : "+f"(sum));
    }
  }

  static inline void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  static inline void end() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  template <typename Scores, typename View>
  static inline Scores dot(View own, View passing, uint) {
    Scores scores;
    begin();
#pragma unroll
    for (int j = 0; j < C::columns; j += 64) {
      float* sums = scores.blocks[0][j / 16].at;
      multiply_jointly<is_bf16, false>(sums, factor(own, 0, 0), factor(passing, j, 0));
#pragma unroll
      for (int d = 16; d < C::head_size; d += 16) {
        multiply_jointly<is_bf16, true>(sums, factor(own, 0, d), factor(passing, j, d));
      }
    }
    end();
    return scores;
  }

  template <typename Vectors, typename Scores, typename View>
  static inline void add_weighted(Vectors& sums, Scores weights, View passing, uint) {
    typename M::Left left[C::columns / 16];
#pragma unroll
    for (int j = 0; j < C::columns / 16; ++j) {
      left[j] = M::weights(weights.blocks[0][j]);
#pragma unroll
      for (uint& word : left[j].words[0]) asm volatile("" : "+r"(word));
    }
    pin(sums);
    begin();
#pragma unroll
    for (int j = 0; j < C::columns / 16; ++j) {
#pragma unroll
      for (int d = 0; d < C::slice; d += 64) {
        add_jointly<is_bf16>(sums.blocks[0][d / 16].at, left[j].words[0],
                             factor(passing, 16 * j, d));
      }
    }
    end();
  }

  static inline void publish_copies() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  template <int Later = 0, typename Grid>
  static inline void wait(Grid& sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Later) : "memory");
    pin(sums);
  }
};

}  // namespace jmo
