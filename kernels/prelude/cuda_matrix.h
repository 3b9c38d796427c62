// Attention's matrix products on NVIDIA's tensor cores. This file defines the same names as
// matrix.h, which documents them, and NVRTC is given it in that file's place.
#pragma once

namespace jmo {

template <int Rows>
struct Sums {
  float at[Rows / 2];
};

inline int lane_row(uint lane) { return lane / 4; }
inline int lane_column(uint lane) { return lane % 4 * 2; }

constexpr int kRowLaneLowBit = 1, kRowLaneHighBit = 2;

inline uint shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Loads four blocks of 8 rows by 16 bytes from shared memory. Lane i passes the address of row i,
// and each lane receives one word of each block.
template <bool Transposed>
inline void load_blocks(uint* words, const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row)));
  }
}

// Adds to `c` a product of 16 rows by 8 columns, whose inner axis is 32 bytes long.
template <int FractionBits>
inline void add_product(float* c, const uint* a, uint b0, uint b1) {
  if constexpr (FractionBits == 7) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else if constexpr (FractionBits == 10) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// The tensor cores multiply 16 rows at once. Blocks of 8 rows exist here only so that Apple's tile
// sizes can be tested. Such a block passes each row twice, and drops the second half of the
// product.
template <typename E, bool Exact, int Rows>
struct Matrices {
  static constexpr bool wide = E::fraction_bits == 23;
  static constexpr int steps = wide ? 2 : 1;  // The inner axis takes this many instructions.
  static constexpr int per_word = wide ? 1 : 2;

  // One lane's share of a factor. Within a step, the words of a left factor first go down its two
  // halves of 8 rows, and the words of a right factor first go along its inner axis.
  struct Factor {
    uint words[steps][4];
  };

  using Left = Factor;
  using Right = Factor;

  template <typename View>
  static inline Factor left(View view, uint lane) {
    return by_rows<0, Rows>(view, lane);
  }

  template <typename View>
  static inline Factor transposed(View view, uint lane) {
    return by_rows<1, 16>(view, lane);
  }

  // Loads a factor from Count rows of a view. A word's number within a step has two bits: bit `Bit`
  // selects the half of the rows, and the other bit selects the half of the step.
  template <int Bit, int Count, typename View>
  static inline Factor by_rows(View view, uint lane) {
    constexpr int second_half = Count - 8;  // The second half starts at this row.
    Factor factor;
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      if constexpr (View::staged) {
        load_blocks<false>(factor.words[step],
                           view.address(lane % 8 + (lane >> Bit & second_half),
                                        step * 8 + (lane >> (2 - Bit) & 4) * per_word));
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = lane_row(lane) + (i >> Bit & 1) * second_half;
        const int column = step * 8 + (lane % 4 + (i >> (1 - Bit) & 1) * 4) * per_word;
        if constexpr (wide) {
          factor.words[step][i] = E::encode(view.at(row, column));
        } else {
          const auto pair = view.pair(row, column);
          factor.words[step][i] = E::encode(pair.at[0], pair.at[1]);
        }
      }
    }
    return factor;
  }

  // Turns sums into a left factor. For f32, the inner axis is permuted into the order in which the
  // lanes already hold their sums, which saves shuffles.
  static inline Factor weights(Sums<16> sums) {
    Factor factor;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (wide) {
        factor.words[0][i] = E::encode(sums.at[i % 2 * 2 + i / 2]);
        factor.words[1][i] = E::encode(sums.at[i % 2 * 2 + i / 2 + 4]);
      } else {
        factor.words[0][i] = E::encode(sums.at[2 * i], sums.at[2 * i + 1]);
      }
    }
    return factor;
  }

  static inline Factor weights(Sums<8> sums) { return weights(twice(sums)); }

  static inline Sums<16> twice(Sums<8> sums) {
    const float* x = sums.at;
    return {{x[0], x[1], x[0], x[1], x[2], x[3], x[2], x[3]}};
  }

  template <typename View>
  static inline Factor right(View view, uint lane) {
    Factor factor;
    if constexpr (View::staged && !wide) {
      load_blocks<true>(factor.words[0], view.address(lane % 16, lane / 16 * 8));
      return factor;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane_column(lane) + i % 2 * 8, column = lane_row(lane) + i / 2 * 8;
      if constexpr (wide) {
        factor.words[i % 2][i / 2 * 2] = E::encode(view.at(row, column));
        factor.words[i % 2][i / 2 * 2 + 1] = E::encode(view.at(row + 1, column));
      } else {
        factor.words[0][i] = E::encode(view.at(row, column), view.at(row + 1, column));
      }
    }
    return factor;
  }

  static inline void multiply_add(Sums<16>& sums, Factor a, Factor b) {
    if constexpr (!wide) {
      add(sums, a, b);
    } else if constexpr (!Exact) {
      add(sums, each(a, rounded), each(b, rounded));
    } else {
      // Each factor is split into a leading part and a remainder, and three TF32 products of those
      // are as accurate as one product in f32. The tensor cores truncate their sums, so these sums
      // start from zero and stay short. An infinite factor has no meaningful remainder, so a
      // correction that is not finite is dropped.
      Sums<16> most = {}, rest = {};
      add(most, each(a, leading), each(b, leading));
      add(rest, each(a, leading), each(b, remainder));
      add(rest, each(a, remainder), each(b, leading));
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        sums.at[e] += most.at[e] + (metal::isfinite(rest.at[e]) ? rest.at[e] : 0.0f);
      }
    }
  }

  static inline void multiply_add(Sums<8>& sums, Factor a, Factor b) {
    Sums<16> both = twice(sums);
    multiply_add(both, a, b);
    sums = {{both.at[0], both.at[1], both.at[4], both.at[5]}};
  }

  static inline void add(Sums<16>& sums, Factor a, Factor b) {
#pragma unroll
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        add_product<E::fraction_bits>(sums.at + 4 * i, a.words[step], b.words[step][2 * i],
                                      b.words[step][2 * i + 1]);
      }
    }
  }

  // The tensor cores drop the last 13 bits of an f32. This product adds half a TF32 ulp on average,
  // which removes that bias in one instruction. True rounding would take several.
  static inline float rounded(float x) { return x * 1.00035f; }
  static inline float leading(float x) { return as_type<float>(as_type<uint>(x) & 0xffffe000u); }
  static inline float remainder(float x) { return rounded(x - leading(x)); }

  static inline Factor each(Factor factor, float (*change)(float)) {
#pragma unroll
    for (int i = 0; i < 4 * steps; ++i) {
      uint& word = factor.words[i / 4][i % 4];
      word = as_type<uint>(change(as_type<float>(word)));
    }
    return factor;
  }
};

template <typename Pack>
inline void start_copy(uchar* to, const uchar* from, bool wanted) {
  constexpr int bytes = sizeof(Pack);
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(wanted ? bytes : 0));
  } else if constexpr (bytes >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(bytes), "r"(wanted ? bytes : 0));
  } else {
    *reinterpret_cast<Pack*>(to) = wanted ? *reinterpret_cast<const Pack*>(from) : Pack{};
  }
}

inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace jmo

#include "kernels/prelude/cuda_joint.h"
