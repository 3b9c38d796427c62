// The fills that draw no random numbers.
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
    // The two ends overlap the rest, so that its stores never straddle a cache line.
    store(output, value);
    const size_t aligned = -reinterpret_cast<uintptr_t>(output) % kVectorBytes / sizeof(U);
#pragma GCC unroll 4
    for (size_t i = aligned; i + kLanes<U> <= count; i += kLanes<U>) store(output + i, value);
    store(output + count - kLanes<U>, value);
  }
};

// {0, 1, 2, ...}, in lanes of any width.
template <class U, size_t... kLane>
Vec<U> lane_numbers(std::index_sequence<kLane...>) {
  return Vec<U>{kLane...};
}

// A sequence that may start again. ramp(target, j, count) writes the terms from j on.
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

// Writes `count` elements, each rounded once. doubles_at(i) gives those from i on.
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

  // Not every instruction set can do this. Each word goes into the fraction of a power of two.
  static V to_doubles(Bits<double> j) {
    const V high = bit_cast<V>(j >> 32 | bit_cast<uint64_t>(0x1p84));
    const V low = bit_cast<V>((j & UINT32_MAX) | bit_cast<uint64_t>(0x1p52));
    return (high - (0x1p84 + 0x1p52)) + low;
  }
};

// cos(i) or sin(i), by the math library.
double wave(bool sine, uint64_t i) {
  const auto of = [sine](double x) { return sine ? __builtin_sin(x) : __builtin_cos(x); };
  if (i >> 53 == 0) return of(i);
  // No double holds such an index, but one holds each of its parts.
  const double a = i >> 32 << 32;
  const double b = i & UINT32_MAX;
  const double slope = sine ? __builtin_cos(a) : -__builtin_sin(a);
  return of(a) * __builtin_cos(b) + slope * __builtin_sin(b);
}

// The cosines and sines of the first whole numbers, with room for a load at the last.
struct Turns {
  static constexpr size_t kCount = 512;
  double cos[kCount + kLanes<float>];
  double sin[kCount + kLanes<float>];

  [[gnu::noinline]] Turns() {
    for (size_t k = 0; k < kCount + kLanes<float>; ++k) {
      cos[k] = wave(false, k);
      sin[k] = wave(true, k);
    }
  }

  static const Turns& table() {
    static const Turns turns;
    return turns;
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
        output[i] = bit_cast<double>(bit_cast<uint64_t>(wave(sine, piece.index + i)) & kept);
      }
    } else {
      for (size_t done = 0; done < piece.count;) {
        const size_t k = (piece.index + done) % Turns::kCount;
        const size_t count = smaller<uint64_t>(piece.count - done, Turns::kCount - k);
        const Turned turned(sine, piece.index + done - k);
        write_doubles(output + done, count, [&](size_t i) {
          return bit_cast<V>(bit_cast<Bits<double>>(turned.by(k + i)) & kept);
        });
        done += count;
      }
    }
  }

  // The wave a little way past `base`, by the formula for a sum of angles.
  struct Turned {
    const Turns& turns = Turns::table();
    bool sine;
    uint64_t base;
    double value;
    double slope;

    Turned(bool sine, uint64_t base)
        : sine(sine), base(base), value(wave(sine, base)), slope(wave(!sine, base)) {
      if (!sine) slope = -slope;
    }

    V by(size_t k) const {
      V result = value * load<double>(turns.cos + k) + slope * load<double>(turns.sin + k);
      // This close to a zero, the two terms cancel and leave too few bits for a float.
      const auto cancelled = magnitude(result) < 0x1p-24;
      if (__builtin_expect(any(cancelled), false)) {
        for (size_t lane = 0; lane < kLanes<double>; ++lane) {
          if (cancelled[lane]) result[lane] = wave(sine, base + k + lane);
        }
      }
      return result;
    }
  };
};

template <class U>
struct Sparsify {
  static constexpr size_t kPeriod = 40;

  // All bits set where an element stays, with room for a load at the last.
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
  // The exponentials fill the processor's window, so it would not find the next misses by itself.
  static constexpr size_t kAheadBytes = 2048;

  [[gnu::flatten]] static void fill(const Piece& shared) {
    const Piece piece = shared;
    const Settings settings{piece.settings};
    const T peak = settings.number<T>(GradientFields::peak);
    const T scale = settings.number<T>(GradientFields::scale);
    const T miss = settings.number<T>(GradientFields::miss);
    const S* input = static_cast<const S*>(piece.input);
    S* output = static_cast<S*>(piece.output);
    if (scale == 0) {
      std::memset(piece.output, 0, piece.count * sizeof(S));
      return;
    }

    // exp() gives infinity here, and nonsense further on.
    const Vec<T> overflow = splat(Limits<T>::max_exponent / kLog2E<T>);
    const auto of = [&](Vec<T> x, T target) {
      return exp(smaller(overflow, x - peak)) * scale - target;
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
  return select_random_fill(op, dtype);  // which throws for an op that it lacks too
}

}  // namespace jmo::cpu::JMO_ISA
