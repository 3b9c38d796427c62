// The CPU's fills that draw no random numbers, and the gradient of cross-entropy.
#include "csrc/cpu/fill/fill.h"

#include "csrc/cpu/families.h"
#include "csrc/cpu/kernels.h"
#include "csrc/cpu/simd/math.h"
#include "csrc/cpu/simd/rounding.h"
#include "csrc/cpu/simd/settings.h"
#include "kernels/lib/fields.h"

namespace jmo::cpu::JMO_ISA {
namespace {

template <class U>
struct Full {
  [[gnu::flatten]] static void fill(const Piece& piece) {
    const auto value = splat(static_cast<U>(Settings{piece.settings}.integer(FullFields::bits)));
    U* output = static_cast<U*>(piece.output);
    const size_t count = piece.count;
    if (count < kLanes<U>) return store_up_to(output, value, count);
    // The first and last stores overlap the others, so that those can be aligned and never straddle
    // a cache line.
    store(output, value);
    const size_t aligned = -reinterpret_cast<uintptr_t>(output) % kVectorBytes / sizeof(U);
#pragma GCC unroll 4
    for (size_t i = aligned; i + kLanes<U> <= count; i += kLanes<U>) store(output + i, value);
    store(output + count - kLanes<U>, value);
  }
};

// Returns {0, 1, 2, ...}, in lanes of any width.
template <class U, size_t... kLane>
Vec<U> lane_numbers(std::index_sequence<kLane...>) {
  return Vec<U>{kLane...};
}

// Writes a sequence that may repeat. ramp(target, j, count) writes the terms from j on, and any
// later cycles are copied from the first.
template <class S, class Ramp>
void write_cycles(const Piece& piece, Ramp ramp) {
  S* output = static_cast<S*>(piece.output);
  const uint64_t period = Settings{piece.settings}.integer(SequenceFields::last) + 1;
  if (period == 0) return ramp(output, piece.index, piece.count);

  const uint64_t j = piece.index % period;
  const size_t cycle = smaller<uint64_t>(piece.count, period);
  const size_t head = smaller<uint64_t>(cycle, period - j);
  ramp(output, j, head);
  ramp(output + head, 0, cycle - head);
  for (size_t done = cycle; done < piece.count; done *= 2) {
    std::memcpy(output + done, output, smaller<uint64_t>(done, piece.count - done) * sizeof(S));
  }
}

template <class U>
struct IntegerSequence {
  [[gnu::flatten]] static void fill(const Piece& piece) {
    const Settings settings{piece.settings};
    const uint64_t start = settings.integer(SequenceFields::start);
    const uint64_t step = settings.integer(SequenceFields::step);
    const auto lanes = lane_numbers<U>(std::make_index_sequence<kLanes<U>>());
    write_cycles<U>(piece, [&](U* target, uint64_t j, size_t count) {
      Vec<U> next = static_cast<U>(start + j * step) + lanes * static_cast<U>(step);
      write_elements(target, count, [&](size_t) {
        const Vec<U> terms = next;
        next += static_cast<U>(kLanes<U> * step);
        return terms;
      });
    });
  }
};

// Writes `count` elements, each rounded once from a double. doubles_at(i) gives the values from i
// on.
template <class S, class DoublesAt>
void write_doubles(S* target, size_t count, DoublesAt doubles_at) {
  write_elements(target, count, [&](size_t i) {
    if constexpr (std::is_same_v<S, double>) {
      return doubles_at(i);
    } else {
      return Doubles{doubles_at(i), doubles_at(i + kLanes<double>)}.for_element<S>();
    }
  });
}

template <class S>
struct FloatSequence {
  using V = Vec<double>;

  [[gnu::flatten]] static void fill(const Piece& piece) {
    const V start = splat(number({piece.settings}, SequenceFields::start));
    const V step = splat(number({piece.settings}, SequenceFields::step));
    const V noise = magnitude(start) * 0x1p-44;
    write_cycles<S>(piece, [&](S* target, uint64_t first, size_t count) {
      write_doubles(target, count, [&](size_t i) {
        const V j = to_doubles(first + i + bit_cast<Bits<double>>(iota<double>()));
        if constexpr (std::is_same_v<S, double>) return fused(j, step, start);
        const V term = j * step + start;
        return zero_where(magnitude(term) < noise, term);
      });
    });
  }

  static double number(Settings settings, int field) {
    if (std::is_same_v<S, double>) return settings.number<double>(field);
    return double{settings.number<float>(field)} + bit_cast<float>(settings.high(field));
  }

  // Converts 64-bit integers to doubles, which not every instruction set has an instruction for.
  // Each 32-bit word is placed in the fraction of a power of two, which is then subtracted.
  static V to_doubles(Bits<double> j) {
    const V high = bit_cast<V>(j >> 32 | bit_cast<uint64_t>(0x1p84));
    const V low = bit_cast<V>((j & UINT32_MAX) | bit_cast<uint64_t>(0x1p52));
    return (high - (0x1p84 + 0x1p52)) + low;
  }
};

// Returns sin(i) or cos(i), from the math library.
double sin_or_cos(bool sine, uint64_t i) {
  const auto of = [sine](double x) { return sine ? __builtin_sin(x) : __builtin_cos(x); };
  if (i >> 53 == 0) return of(i);
  // No double holds such an index exactly, so it is split into two parts that doubles do hold.
  const double a = i >> 32 << 32;
  const double b = i & UINT32_MAX;
  const double slope = sine ? __builtin_cos(a) : -__builtin_sin(a);
  return of(a) * __builtin_cos(b) + slope * __builtin_sin(b);
}

// The cosines and sines of the first whole numbers, padded so that a vector can be loaded at the
// last.
struct AngleTable {
  static constexpr size_t kCount = 512;
  double cos[kCount + kLanes<float>];
  double sin[kCount + kLanes<float>];

  [[gnu::noinline]] AngleTable() {
    for (size_t k = 0; k < kCount + kLanes<float>; ++k) {
      cos[k] = sin_or_cos(false, k);
      sin[k] = sin_or_cos(true, k);
    }
  }

  static const AngleTable& table() {
    static const AngleTable angles;
    return angles;
  }
};

template <class S>
struct Trig {
  using V = Vec<double>;

  [[gnu::flatten]] static void fill(const Piece& piece) {
    const Settings settings{piece.settings};
    const bool sine = settings.flag(TrigFields::sine);
    const uint64_t kept = UINT64_MAX >> settings.flag(TrigFields::absolute);
    S* output = static_cast<S*>(piece.output);
    if constexpr (std::is_same_v<S, double>) {
      for (size_t i = 0; i < piece.count; ++i) {
        output[i] = bit_cast<double>(bit_cast<uint64_t>(sin_or_cos(sine, piece.index + i)) & kept);
      }
    } else {
      for (size_t done = 0; done < piece.count;) {
        const size_t k = (piece.index + done) % AngleTable::kCount;
        const size_t count = smaller<uint64_t>(piece.count - done, AngleTable::kCount - k);
        const AngleSum angle_sum(sine, piece.index + done - k);
        write_doubles(output + done, count, [&](size_t i) {
          return bit_cast<V>(bit_cast<Bits<double>>(angle_sum.by(k + i)) & kept);
        });
        done += count;
      }
    }
  }

  // Computes the sine or cosine a little way past `base`, by the formula for a sum of angles.
  struct AngleSum {
    const AngleTable& angles = AngleTable::table();
    bool sine;
    uint64_t base;
    double value;
    double slope;

    AngleSum(bool sine, uint64_t base)
        : sine(sine), base(base), value(sin_or_cos(sine, base)), slope(sin_or_cos(!sine, base)) {
      if (!sine) slope = -slope;
    }

    V by(size_t k) const {
      V result = value * load<double>(angles.cos + k) + slope * load<double>(angles.sin + k);
      // This close to a zero, the two terms cancel and leave too few correct bits for a float.
      const auto cancelled = magnitude(result) < 0x1p-24;
      if (__builtin_expect(any(cancelled), false)) {
        for (size_t lane = 0; lane < kLanes<double>; ++lane) {
          if (cancelled[lane]) result[lane] = sin_or_cos(sine, base + k + lane);
        }
      }
      return result;
    }
  };
};

template <class U>
struct Sparsify {
  static constexpr size_t kPeriod = 40;

  // A mask has all its bits set where an element is kept. The table is padded so that a vector can
  // be loaded at any phase.
  struct Masks {
    U at[kPeriod + kLanes<U>] = {};

    constexpr Masks() {
      for (size_t i = 0; i < kPeriod + kLanes<U>; ++i) {
        if (0x12483596AC >> i % kPeriod & 1) at[i] = kHighest<U>;
      }
    }
  };

  [[gnu::flatten]] static void fill(const Piece& shared) {
    static constexpr Masks kMasks;
    const Piece piece = shared;
    const U* input = static_cast<const U*>(piece.input);
    U* output = static_cast<U*>(piece.output);
    size_t phase = piece.index % kPeriod;
    size_t i = 0;
    for (; i + kLanes<U> <= piece.count; i += kLanes<U>) {
      store(output + i, read<Vec<U>>(input + i) & read<Vec<U>>(kMasks.at + phase));
      phase += kLanes<U> % kPeriod;
      if (phase >= kPeriod) phase -= kPeriod;
    }
    for (; i < piece.count; ++i) output[i] = input[i] & kMasks.at[phase++];
  }
};

template <class S>
struct CrossEntropyGradient {
  using T = Arithmetic<S>;
  // The exponentials fill the processor's instruction window, so it would not reach the next cache
  // misses by itself. The loop therefore prefetches this far ahead.
  static constexpr size_t kAheadBytes = 2048;

  [[gnu::flatten]] static void fill(const Piece& shared) {
    const Piece piece = shared;
    const Settings settings{piece.settings};
    const T max = settings.number<T>(GradientFields::max);
    const T scale = settings.number<T>(GradientFields::scale);
    const T miss = settings.number<T>(GradientFields::miss);
    const S* input = static_cast<const S*>(piece.input);
    S* output = static_cast<S*>(piece.output);
    if (scale == 0) {
      std::memset(piece.output, 0, piece.count * sizeof(S));
      return;
    }

    // Our exp() gives infinity at this argument, and nonsense beyond it.
    const Vec<T> overflow = splat(Limits<T>::max_exponent / kLog2E<T>);
    const auto of = [&](Vec<T> x, T target) {
      return exp(smaller(overflow, x - max)) * scale - target;
    };
    const auto gradient = [&](size_t i, T target) {
      return of(load_up_to<T>(input + i, piece.readable - i), target);
    };
    const uint64_t label = settings.integer(GradientFields::label) - piece.index;
    const bool labelled = label < piece.count;
    const Vec<T> at_label =
        labelled ? gradient(label, settings.number<T>(GradientFields::hit)) : Vec<T>{};
    constexpr size_t kStep = 2 * kCacheLine / sizeof(T);
    size_t done = 0;
    for (; done + kStep <= piece.count; done += kStep) {
#pragma GCC unroll 2
      for (size_t line = 0; line < kStep * sizeof(S); line += kCacheLine) {
        prefetch(input + done, kAheadBytes + line);
        prefetch(output + done, kAheadBytes + line);
      }
#pragma GCC unroll 8
      for (size_t i = 0; i < kStep; i += kLanes<T>) {
        store(output + done + i, of(load<T>(input + done + i), miss));
      }
    }
    write_elements(output + done, piece.count - done,
                   [&](size_t i) { return gradient(done + i, miss); });
    if (labelled) store_up_to(output + label, at_label, 1);
  }
};

}  // namespace

FillKernel select_fill(Op op, DType dtype) {
  const bool floats = kDTypes[static_cast<size_t>(dtype)].kind == Kind::kFloat;
  if (op == Op::kFull) return for_width<Full>(dtype);
  if (op == Op::kSequence && floats) return for_float<FloatSequence>(dtype);
  if (op == Op::kSequence) return for_width<IntegerSequence>(dtype);
  if (op == Op::kTrig) return for_float<Trig>(dtype);
  if (op == Op::kSparsify) return for_width<Sparsify>(dtype);
  if (op == Op::kCrossEntropyGradient) return for_float<CrossEntropyGradient>(dtype);
  // That function throws if it has no kernel for the op either.
  return select_random_fill(op, dtype);
}

}  // namespace jmo::cpu::JMO_ISA
