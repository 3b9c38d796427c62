// The CPU's fills that draw random numbers. Each takes a block of elements at a time through a few
// short loops, because one long chain of arithmetic would leave the processor waiting.
#include "csrc/cpu/families.h"
#include "csrc/cpu/fill/erfinv.h"
#include "csrc/cpu/fill/fill.h"
#include "csrc/cpu/simd/rounding.h"
#include "csrc/cpu/simd/settings.h"
#include "csrc/cpu/simd/threefry.h"
#include "kernels/lib/fields.h"

namespace jmo::cpu::JMO_ISA {
namespace {

constexpr size_t kBlock = 256;

// Calls visit(target, index, count) for each block of a piece.
template <class S, class Visit>
void for_each_block(const Piece& piece, Visit visit) {
  for (size_t done = 0; done < piece.count; done += kBlock) {
    const size_t rest = piece.count - done;
    visit(static_cast<S*>(piece.output) + done, piece.index + done, rest < kBlock ? rest : kBlock);
  }
}

// The random bits of a block, rounded up to a whole vector. U has 32 or 64 bits.
template <class U>
struct RandomBits {
  alignas(kVectorBytes) U at[kBlock];

  [[gnu::flatten, gnu::noinline]] void draw(uint64_t key, uint64_t index, size_t count) {
    constexpr size_t kWidth = kLanes<uint32_t>;
    size_t i = 0;
    for (; i + 2 * kWidth < count; i += kInterleaved * kWidth) {
      draw_vectors<kInterleaved>(key, index + i, at + i);
    }
    for (; i < count; i += kWidth) draw_vectors<1>(key, index + i, at + i);
  }

 private:
  template <size_t kVectors>
  static void draw_vectors(uint64_t key, uint64_t index, U* target) {
    constexpr size_t kWidth = kLanes<uint32_t>;
    Threefry<kVectors> state;
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) {
      state.high[i] = splat(static_cast<uint32_t>(index >> 32));
      state.low[i] = static_cast<uint32_t>(index) +
                     (bit_cast<Words>(iota<float>()) + static_cast<uint32_t>(i * kWidth));
    }
    state.encrypt(key);
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i, target += kWidth) {
      if constexpr (sizeof(U) == 4) {
        store(target, state.high[i] ^ state.low[i]);
      } else {
        constexpr auto kAll = std::make_index_sequence<kWidth>();
        store(target, join<0>(state.low[i], state.high[i], kAll));
        store(target + kWidth / 2, join<kWidth / 2>(state.low[i], state.high[i], kAll));
      }
    }
  }

  // Joins the low and high words, from lane kFirst on, into 64-bit lanes.
  template <size_t kFirst, size_t... kLane>
  static Vec<uint64_t> join(Words low, Words high, std::index_sequence<kLane...>) {
    return bit_cast<Vec<uint64_t>>(
        shuffle<(kFirst + kLane / 2 + kLane % 2 * sizeof...(kLane))...>(low, high));
  }
};

// The settings and the arithmetic that `uniform` and `normal` share.
template <class S>
struct FloatDraw {
  using T = Arithmetic<S>;
  using V = Vec<T>;

  explicit FloatDraw(Settings settings)
      : key(settings.integer(FloatDrawFields::key)),
        shift(splat(settings.number<T>(FloatDrawFields::shift))),
        scale(splat(settings.number<T>(FloatDrawFields::scale))),
        whole(settings.flag(FloatDrawFields::whole)) {}

  // Returns x * scale + shift in a form that has been rounded only once when it is stored.
  V scale_and_shift(V x) const {
    if constexpr (kIsHalf<S>) {
      const auto [low, high] = Doubles::from(x);
      const double a = scale[0], b = shift[0];
      return Doubles{low * a + b, high * a + b}.for_element<S>();
    } else {
      return fused(x, scale, shift);
    }
  }

  // Returns whether an ordinary product and sum already round only once. For f32 and f64 the shift
  // must be zero, and in half precision the scale must also be 1.
  bool needs_no_fusing() const { return shift[0] == 0 && (!kIsHalf<S> || scale[0] == 1); }

  template <class VectorAt>
  void write(S* target, size_t count, VectorAt vector_at) const {
    if (!whole) return write_elements(target, count, vector_at);
    write_elements(target, count,
                   [&](size_t i) { return nearest_whole(rounded_to<S>(vector_at(i))); });
  }

  uint64_t key;
  V shift;
  V scale;
  bool whole;
};

template <class T>
using RandomBitsFor = RandomBits<LaneOf<Bits<T>>>;

template <class S>
struct Uniform {
  using T = Arithmetic<S>;

  [[gnu::flatten]] static void fill(const Piece& piece) {
    const FloatDraw<S> draw({piece.settings});
    // No processor has a fused multiply-add for bf16, and saying so here keeps the test out of its
    // loop.
    const bool stepwise = std::is_same_v<S, BF16> || !piece.fused || draw.shift[0] == 0;
    RandomBitsFor<T> bits;
    for_each_block<S>(piece, [&](S* target, uint64_t index, size_t count) {
      bits.draw(draw.key, index, count);
      draw.write(target, count, [&](size_t i) {
        const Vec<T> u = unit_draw<S, T>(read<Bits<T>>(bits.at + i));
        return maximum(draw.shift, stepwise ? rounded_to<S>(u * draw.scale) + draw.shift
                                            : draw.scale_and_shift(u));
      });
    });
  }
};

template <class S>
struct Normal {
  using T = Arithmetic<S>;

  [[gnu::flatten]] static void fill(const Piece& piece) {
    const FloatDraw<S> draw({piece.settings});
    const bool accurate = Settings{piece.settings}.flag(FloatDrawFields::accurate);
    const Vec<T> root_two = rounded_to<S>(splat(T(1.4142135623730951)));
    constexpr T kLeast = -1 + T(1) / (uint64_t{2} << kDrawnBits<S>);
    RandomBitsFor<T> bits;
    T z[kBlock], w[kBlock];
    for_each_block<S>(piece, [&](S* target, uint64_t index, size_t count) {
      bits.draw(draw.key, index, count);
      for (size_t i = 0; i < count; i += kLanes<T>) {
        const Vec<T> u = 2 * unit_draw<S, T>(read<Bits<T>>(bits.at + i)) + kLeast;
        store(z + i, u);
        store(w + i, erfinv_argument(u, accurate));
      }
      for (size_t i = 0; i < count; i += kLanes<T>) {
        store(z + i, erfinv_ratio(load<T>(w + i)) * load<T>(z + i));
      }
      draw.write(target, count, [&](size_t i) {
        const Vec<T> normal = rounded_to<S>(rounded_to<S>(load<T>(z + i)) * root_two);
        return draw.needs_no_fusing() ? normal * draw.scale + draw.shift
                                      : draw.scale_and_shift(normal);
      });
    });
  }
};

// Computes remainders by Barrett's method, whose estimate of the quotient is at most one too small.
template <class U>
struct Modulus {
  explicit Modulus(U span) : span(span), inverse(span ? kHighest<U> / span : 0) {}

  // Returns n % span, or n itself if the span is 0.
  U of(U n) const {
    using Wide = std::conditional_t<sizeof(U) == 4, uint64_t, __uint128_t>;
    const U rest = n - static_cast<U>(Wide{n} * inverse >> 8 * sizeof(U)) * span;
    return smaller<U>(rest, rest - span);
  }

  U span;
  U inverse;
};

template <class S>
struct Randint {
  using U = std::conditional_t<sizeof(S) == 8, uint64_t, uint32_t>;

  [[gnu::flatten]] static void fill(const Piece& piece) {
    const Settings settings{piece.settings};
    const Modulus<U> modulus(settings.number<U>(RandintFields::span));
    const U least = settings.number<U>(RandintFields::least);
    const U multiplier = settings.number<U>(RandintFields::multiplier);
    const U mask = settings.number<U>(RandintFields::mask);
    RandomBits<U> high, low;
    for_each_block<S>(piece, [&](S* target, uint64_t index, size_t count) {
      low.draw(settings.integer(RandintFields::low_key), index, count);
      for (size_t i = 0; i < count; ++i) low.at[i] = modulus.of(low.at[i] & mask);
      if (multiplier != 0) {
        high.draw(settings.integer(RandintFields::high_key), index, count);
        for (size_t i = 0; i < count; ++i) {
          low.at[i] = modulus.of(modulus.of(high.at[i] & mask) * multiplier + low.at[i]);
        }
      }
      for (size_t i = 0; i < count; ++i) target[i] = static_cast<S>(least + low.at[i]);
    });
  }
};

// Draws 4-bit integers. Each byte holds two draws, with the earlier in its low four bits.
struct Randint4 {
  static void fill(const Piece& piece) {
    const uint64_t origin = Settings{piece.settings}.integer(RandintFields::first);
    uint8_t draws[2 * kBlock];
    for_each_block<uint8_t>(piece, [&](uint8_t* target, uint64_t byte, size_t count) {
      // A piece's index counts bytes from the origin on, and each byte takes two indices.
      const uint64_t index = 2 * byte - origin;
      const size_t head = smaller<uint64_t>(2 * count, until_carry(index));
      Randint<uint8_t>::fill({piece.settings, index, head, draws, nullptr, 0});
      Randint<uint8_t>::fill(
          {piece.settings, index + head, 2 * count - head, draws + head, nullptr, 0});
      for (size_t i = 0; i < count; ++i) target[i] = (draws[2 * i] & 15) | draws[2 * i + 1] << 4;
    });
  }
};

}  // namespace

FillKernel select_random_fill(Op op, DType dtype) {
  if (op == Op::kUniform) return for_float<Uniform>(dtype);
  if (op == Op::kNormal) return for_float<Normal>(dtype);
  if (op == Op::kRandint) return for_width<Randint>(dtype);
  if (op == Op::kRandint4) return Randint4::fill;
  throw_no_kernel(op);
}

}  // namespace jmo::cpu::JMO_ISA
