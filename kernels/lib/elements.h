// The dtypes that the kernels handle, and packs: runs of adjacent elements that a thread loads or
// stores in one memory access.
#pragma once

namespace jmo {

constant constexpr float kLargest = 3.40282347e38f;

template <bool First, typename A, typename B>
struct Choose {
  using Type = A;
};

template <typename A, typename B>
struct Choose<false, A, B> {
  using Type = B;
};

template <typename T, int N>
struct Array {
  T at[N];
};

// Evaluates a polynomial, whose coefficients start with that of the highest power.
template <int N>
inline float polynomial(float x, Array<float, N> coefficients) {
  float sum = coefficients.at[0];
#pragma unroll
  for (int i = 1; i < N; ++i) sum = metal::fma(sum, x, coefficients.at[i]);
  return sum;
}

// Each dtype is a struct like this one. An element is stored in memory as `Bits`, and arithmetic
// uses `Value`, which is at least 32 bits wide.

struct F32 {
  using Bits = uint;
  using Value = float;
  static constant constexpr bool floating = true;
  static constant constexpr int fraction_bits = 23;

  static inline float decode(uint bits) { return as_type<float>(bits); }
  static inline uint encode(float value) { return as_type<uint>(value); }
  static inline float lowest() { return -INFINITY; }
  static inline float highest() { return INFINITY; }
};

template <bool IsBF16>
struct Float16 {
  using Bits = ushort;
  using Value = float;
  static constant constexpr bool floating = true;
  static constant constexpr int fraction_bits = IsBF16 ? 7 : 10;

  static inline float decode(ushort bits) {
    return IsBF16 ? as_type<float>(uint(bits) << 16) : widen_f16(bits);
  }
  static inline uint encode(float low, float high) {
    return IsBF16 ? narrow_bf16(low, high) : narrow_f16(low, high);
  }
  static inline float lowest() { return -INFINITY; }
  static inline float highest() { return INFINITY; }
};

template <typename Unsigned, typename Stored, typename Wide, Wide Highest>
struct Integer {
  using Bits = Unsigned;
  using Value = Wide;
  static constant constexpr bool floating = false;

  static inline Wide decode(Bits bits) { return Wide(Stored(bits)); }
  static inline Bits encode(Wide value) { return Bits(value); }
  static inline Wide lowest() { return Wide(-1) < Wide(1) ? ~Highest : Wide(0); }
  static inline Wide highest() { return Highest; }
};

using F16 = Float16<false>;
using BF16 = Float16<true>;
using Bool = Integer<uchar, uchar, uint, 1>;
using U8 = Integer<uchar, uchar, uint, 0xff>;
using U16 = Integer<ushort, ushort, uint, 0xffff>;
using U32 = Integer<uint, uint, uint, 0xffffffff>;
using U64 = Integer<ulong, ulong, ulong, 0xffffffffffffffff>;
using S8 = Integer<uchar, int8_t, int, 0x7f>;
using S16 = Integer<ushort, short, int, 0x7fff>;
using S32 = Integer<uint, int, int, 0x7fffffff>;
using S64 = Integer<ulong, long, long, 0x7fffffffffffffff>;

// The dtype in which sums and products of E are computed. Integers must wrap on overflow, and C++
// defines that only for unsigned types.
template <typename E>
using Wrapping =
    typename Choose<E::floating, F32,
                    typename Choose<sizeof(typename E::Value) == 8, U64, U32>::Type>::Type;

template <typename E, typename V>
inline typename E::Value convert(V value, E) {
  return typename E::Value(value);
}

template <typename V>
inline uint convert(V value, Bool) {
  return value != V(0) ? 1u : 0u;
}

// A pack holds W adjacent elements. Narrow elements stay packed in 32-bit words, which takes the
// fewest registers.
template <typename E, int W>
struct alignas(sizeof(typename E::Bits) * W < 16 ? sizeof(typename E::Bits) * W : 16) Pack {
  using Bits = typename E::Bits;
  using Word = typename Choose<(sizeof(Bits) < 4 && sizeof(Bits) * W >= 4), uint, Bits>::Type;
  static constant constexpr int per_word = sizeof(Word) / sizeof(Bits);

  Word words[W / per_word];

  static inline int shift(int i) { return i % per_word * 8 * int(sizeof(Bits)); }
  inline Bits get(int i) const { return Bits(words[i / per_word] >> shift(i)); }

  // Sets element i, which must have been zero.
  inline void set(int i, Bits bits) { words[i / per_word] |= Word(Word(bits) << shift(i)); }
};

template <typename E, typename V, int W>
inline Pack<E, W> encode(Array<V, W> values, E) {
  Pack<E, W> pack = {};
#pragma unroll
  for (int i = 0; i < W; ++i) pack.set(i, E::encode(values.at[i]));
  return pack;
}

template <bool IsBF16, int W>
inline Pack<Float16<IsBF16>, W> encode(Array<float, W> values, Float16<IsBF16>) {
  using HalfPack = Pack<Float16<IsBF16>, W>;
  HalfPack pack;
#pragma unroll
  for (int i = 0; i < W; i += 2) {
    const uint word = Float16<IsBF16>::encode(values.at[i], values.at[(i + 1) % W]);
    pack.words[i / 2] = typename HalfPack::Word(word);
  }
  return pack;
}

// Loads the pack at `offset`, which counts elements and must be a multiple of W.
template <typename E, int W>
inline Pack<E, W> load_pack(const device uchar* base, ulong offset) {
  return *reinterpret_cast<const device Pack<E, W>*>(base + offset * sizeof(typename E::Bits));
}

template <typename E, int W>
inline void store_pack(device uchar* base, ulong offset, Pack<E, W> pack) {
  *reinterpret_cast<device Pack<E, W>*>(base + offset * sizeof(typename E::Bits)) = pack;
}

}  // namespace jmo
