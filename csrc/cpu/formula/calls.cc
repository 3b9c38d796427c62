// The steps that are too rare, or need too many registers, to have actions of their own. They read
// their operands from the frame, and write their result to its first strip.
#include "csrc/cpu/formula/functions.h"
#include "csrc/cpu/formula/interpreter.h"
#include "csrc/cpu/simd/elements.h"

namespace jmo::cpu::JMO_ISA {
namespace {

// Rounds each lane to the nearest value of S, which is a half-precision type.
template <class S, class V>
V rounded_to(V x) {
  using T = LaneOf<V>;
  Vec<float> narrow{};
  for (size_t lane = 0; lane < kLanes<T>; ++lane) narrow[lane] = static_cast<float>(x[lane]);
  S stored[kLanes<float>];
  store(stored, narrow);
  narrow = load<float>(stored);
  for (size_t lane = 0; lane < kLanes<T>; ++lane) x[lane] = narrow[lane];
  return x;
}

// Converts to a vector of integers as XLA does: it saturates, and gives 0 for NaN.
template <class R, class V>
R saturated(V x) {
  using T = LaneOf<V>;
  using N = LaneOf<R>;
  const auto is_high = x >= T(kHighest<N> / 2 + 1) * 2, is_low = x < T(kLowest<N>);
  const R inside = __builtin_convertvector(zero_where(is_high | is_low | (x != x), x), R);
  return select(is_high, splat(kHighest<N>), select(is_low, splat(kLowest<N>), inside));
}

// Divides as XLA does: by 0 it gives -1, and the lowest int divided by -1 gives itself.
template <class R>
R quotient(R x, R y) {
  using N = LaneOf<R>;
  auto is_special = y == 0;
  if constexpr (std::is_signed_v<N>) is_special |= (x == kLowest<N>)&(y == -1);
  const R divisor = select(is_special, splat(N(1)), y);
  R result;
  if constexpr (sizeof(N) == 4) {
    // A double holds such a quotient well enough to truncate it, and has a vector division.
    using Doubles = Vec<double, kLanes<N>>;
    result = __builtin_convertvector(
        __builtin_convertvector(x, Doubles) / __builtin_convertvector(divisor, Doubles), R);
  } else {
    result = x / divisor;
  }
  return select(y == 0, ~R{}, result);
}

}  // namespace

template <class T>
[[gnu::flatten, gnu::noinline]] void call_step(const Instruction& now, const Run& run,
                                               size_t vectors) {
  using V = Vec<T>;
  using I = Ints<T>;
  using U = Bits<T>;
  constexpr int kWidth = 8 * sizeof(T);

  // Gives f two operands of the type of its first argument. A step with one ignores the second.
  const auto each = [&](auto type, auto f) {
    using Operand = decltype(type);
    const V* x = reinterpret_cast<const V*>(run.frame + now.operands[0]);
    const V* y = reinterpret_cast<const V*>(run.frame + now.operands[1]);
    V* to = reinterpret_cast<V*>(run.frame);
    for (size_t i = 0; i < vectors; ++i) {
      to[i] = bit_cast<V>(f(bit_cast<Operand>(x[i]), bit_cast<Operand>(y[i])));
    }
  };
  // The words go straight from memory to memory. Putting each into a lane would take much longer.
  const auto read_table = [&](const void* tables) {
    using N = IntLike<T>;
    each(I{},
         [last = splat(N(now.table_size - 1))](I x, I) { return smaller(larger(x, I{}), last); });
    const char* table = static_cast<const char*>(tables) + now.table_start * sizeof(N);
#pragma GCC unroll 8
    for (char *at = run.frame, *end = at + vectors * sizeof(V); at != end; at += sizeof(N)) {
      std::memcpy(at, table + read<N>(at) * sizeof(N), sizeof(N));
    }
  };
  const auto within = [](U y) { return y & (kWidth - 1); };

  // clang-format off
  switch (now.step) {
    case Step::kFloatRead: return read_table(run.float_tables);
    case Step::kIntRead: return read_table(run.int_tables);
    case Step::kRemainder: return each(V{}, [](V x, V y) { return remainder(x, y); });
    case Step::kFloor: return each(V{}, [](V x, V) { return floor(x); });
    case Step::kRoundEven: return each(V{}, [](V x, V) { return round_even(x); });
    case Step::kRsqrt: return each(V{}, [](V x, V) { return rsqrt(x); });
    case Step::kExp: return each(V{}, [](V x, V) { return exp_of_any(x); });
    case Step::kLog: return each(V{}, [](V x, V) { return log_of_any(x); });
    case Step::kSin: return each(V{}, [](V x, V) { return sine<0>(x); });
    case Step::kCos: return each(V{}, [](V x, V) { return sine<1>(x); });
    case Step::kTanh: return each(V{}, [](V x, V) { return tanh(x); });
    case Step::kPow: return each(V{}, [](V x, V y) { return power(x, y); });
    case Step::kRoundToF16: return each(V{}, [](V x, V) { return rounded_to<F16>(x); });
    case Step::kRoundToBF16: return each(V{}, [](V x, V) { return rounded_to<BF16>(x); });
    case Step::kSignBit: return each(I{}, [](I x, I) { return x < 0; });
    case Step::kIntMultiply: return each(U{}, [](U x, U y) { return x * y; });
    case Step::kIntDivide: return each(I{}, [](I x, I y) { return quotient(x, y); });
    case Step::kUnsignedDivide: return each(U{}, [](U x, U y) { return quotient(x, y); });
    case Step::kShiftLeft:
      return each(U{}, [&](U x, U y) { return zero_where(y >= kWidth, x << within(y)); });
    case Step::kUnsignedShiftRight:
      return each(U{}, [&](U x, U y) { return zero_where(y >= kWidth, x >> within(y)); });
    case Step::kShiftRight:
      return each(U{}, [](U x, U y) {
        return bit_cast<I>(x) >> bit_cast<I>(smaller(y, U{} + (kWidth - 1)));
      });
    case Step::kToFloat: return each(I{}, [](I x, I) { return __builtin_convertvector(x, V); });
    case Step::kUnsignedToFloat:
      return each(U{}, [](U x, U) { return __builtin_convertvector(x, V); });
    case Step::kToInt: return each(V{}, [](V x, V) { return saturated<I>(x); });
    case Step::kToUnsigned: return each(V{}, [](V x, V) { return saturated<U>(x); });
    default: __builtin_trap();  // The scheduler gives every other step an action.
  }
  // clang-format on
}

template void call_step<float>(const Instruction&, const Run&, size_t);
template void call_step<double>(const Instruction&, const Run&, size_t);

}  // namespace jmo::cpu::JMO_ISA
