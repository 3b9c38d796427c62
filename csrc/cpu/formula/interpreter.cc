// The interpreter's loops. The inner one keeps the accumulator in registers, which compilers manage
// only if it makes no call, and needs few other registers. It leaves all else to the outer one.
#include "csrc/cpu/formula/interpreter.h"

#include "csrc/cpu/formula/functions.h"

namespace jmo::cpu::JMO_ISA {
namespace {

template <class F, size_t... kIndex>
[[gnu::always_inline]] inline void unrolled(F f, std::index_sequence<kIndex...>) {
  (f(kIndex), ...);
}

template <size_t kVectors>
struct Each {
  template <class F>
  [[gnu::always_inline]] void operator()(F f) const {
    unrolled(f, std::make_index_sequence<kVectors>());
  }
};

struct Cursor {
  const Instruction* next;
  const char* point;
  char* states;
  size_t done;  // This counts the points that are finished.
};

// Runs until the points end, and then gives null, or until an instruction needs the outer loop.
// Outside this function, the accumulator lies in the frame's first strip.
template <class T, size_t kVectors>
[[gnu::flatten, gnu::noinline]] const Instruction* run_in_registers(const Run& run,
                                                                    Cursor& cursor) {
  using V = Vec<T>;
  using I = Ints<T>;
  using U = Bits<T>;
  char* const frame = run.frame;
  const Instruction *next = cursor.next, *const end = run.code + run.code_size;
  const char* point = cursor.point;
  char* states = cursor.states;
  size_t left = run.count - cursor.done;
  const size_t point_bytes = run.point_bytes, state_step = run.state_step;
  const Instruction* const code = run.code;
  constexpr Each<kVectors> each;
  V a[kVectors];
  const auto load = [&](uint32_t offset) {
    each([&, from = reinterpret_cast<const V*>(frame + offset)](size_t i) { a[i] = from[i]; });
  };
  const auto store = [&](uint32_t offset) {
    each([&, to = reinterpret_cast<V*>(frame + offset)](size_t i) { to[i] = a[i]; });
  };
  load(0);

  for (;;) {
    if (next == end) {
      if (--left == 0) return nullptr;
      point += point_bytes;
      states += state_step;
      next = code;
    }
    const Instruction* now = next++;
    const auto strip = [&](int k) { return reinterpret_cast<const V*>(frame + now->operands[k]); };
    const auto field = [&](int k) { return splat(read<T>(point + now->operands[k])); };
    const auto target = [&] { return reinterpret_cast<V*>(frame + now->to); };
    const auto state = [&] { return reinterpret_cast<V*>(states + now->to); };

    // Each of these sets the accumulator to f of itself and the operands that its name lists.
    const auto alone = [&](auto f) { each([&](size_t i) { a[i] = bit_cast<V>(f(a[i])); }); };
    const auto with_strip = [&](auto f) {
      each([&, x = strip(0)](size_t i) { a[i] = bit_cast<V>(f(a[i], x[i])); });
    };
    const auto with_ints = [&](auto f) {
      with_strip([&](V v, V x) { return f(bit_cast<I>(v), bit_cast<I>(x)); });
    };
    const auto with_words = [&](auto f) {
      with_strip([&](V v, V x) { return f(bit_cast<U>(v), bit_cast<U>(x)); });
    };
    const auto with_word = [&](auto f) {
      alone([&, s = splat(read<LaneOf<U>>(point + now->operands[0]))](V v) {
        return f(bit_cast<U>(v), s);
      });
    };
    const auto load_input = [&] {
      const V* x = reinterpret_cast<const V*>(run.inputs + (run.count - left) * run.input_step);
      each([&, factor = splat(T(run.input_factor))](size_t i) { a[i] = x[i] * factor; });
    };
    const auto with_field = [&](auto f) { alone([&, s = field(0)](V v) { return f(v, s); }); };
    const auto with_strips = [&](auto f) {
      each([&, x = strip(0), y = strip(1)](size_t i) { a[i] = f(a[i], x[i], y[i]); });
    };
    const auto with_field_and_strip = [&](int k, auto f) {
      each([&, s = field(k), x = strip(1 - k)](size_t i) { a[i] = f(a[i], s, x[i]); });
    };
    const auto plus_kept_square = [&](auto f) {
      each([&, s = field(0), x = strip(1), to = target()](size_t i) {
        const V d = to[i] = f(s, x[i]);
        a[i] = multiply_add(d, d, a[i]);
      });
    };
    const auto in_every_lane = [&](auto holds) {
      I all[2] = {~I{}, ~I{}};
      each([&, limit = state()](size_t i) {
        all[i % 2] = Isa::opaque(all[i % 2] & Isa::opaque(I(holds(a[i], limit[i]))));
      });
      return !any(~(all[0] & all[1]));
    };
    const auto plus = [](auto v, auto x) { return v + x; };
    const auto minus = [](auto v, auto x) { return v - x; };
    const auto from = [](auto v, auto x) { return x - v; };
    const auto times = [](V v, V x) { return v * x; };
    const auto times_plus = [](V v, V x, V y) { return multiply_add(v, x, y); };
    const auto plus_product = [](V v, V x, V y) { return multiply_add(x, y, v); };

    const auto plus_square_of_difference = [](V v, V s, V x) {
      return multiply_add(s - x, s - x, v);
    };
    const auto add_product_to_state = [&] {
      each([&, sum = state(), x = strip(0)](size_t i) {
        sum[i] = multiply_add(a[i], x[i], sum[i]);
      });
    };
    const auto repeated = [&](auto action) {
      for (const Instruction* last = now + now->repeats; action(), now != last;) now = next++;
    };
    const auto leave = [&] {
      store(0);
      cursor = {next, point, states, run.count - left};
      return now;
    };

    if (now->load == Instruction::kZeros) {
      alone([](V) { return V{}; });
    } else if (now->load) {
      load(now->load);
    }
    // clang-format off
    switch (now->action) {
      case Action::kLoadScalar: with_field([](V, V s) { return s; }); break;
      case Action::kLoadInput: load_input(); break;
      case Action::kKeep: break;
      case Action::kSplat: each([to = target(), s = field(0)](size_t i) { to[i] = s; }); break;

      case Action::kNegate: alone([](V v) { return -v; }); break;
      case Action::kAbs: alone([](V v) { return magnitude(v); }); break;
      case Action::kSquare: alone([](V v) { return v * v; }); break;
      case Action::kSqrt: alone([](V v) { return Isa::sqrt(v); }); break;
      case Action::kRoundToF32: alone([](V v) { return rounded_to_f32(v); }); break;
      case Action::kToFloat:
        // Few processors can convert 64-bit ints in vectors, so the scheduler makes that a call.
        if constexpr (sizeof(T) == 4) {
          alone([](V v) { return __builtin_convertvector(bit_cast<I>(v), V); });
        }
        break;

      case Action::kAdd: with_strip(plus); break;
      case Action::kAddScalar: with_field(plus); break;
      case Action::kSubtract: with_strip(minus); break;
      case Action::kSubtractScalar: with_field(minus); break;
      case Action::kSubtractFrom: with_strip(from); break;
      case Action::kSubtractFromScalar: with_field(from); break;
      case Action::kMultiply: with_strip(times); break;
      case Action::kMultiplyScalar: with_field(times); break;
      case Action::kDivide: with_strip([](V v, V x) { return v / x; }); break;
      case Action::kDivideInto: with_strip([](V v, V x) { return x / v; }); break;
      case Action::kMaximum: with_strip([](V v, V x) { return maximum(v, x); }); break;
      case Action::kMinimum: with_strip([](V v, V x) { return minimum(v, x); }); break;
      case Action::kLess: with_strip([](V v, V x) { return v < x; }); break;
      case Action::kGreater: with_strip([](V v, V x) { return v > x; }); break;
      case Action::kLessEqual: with_strip([](V v, V x) { return v <= x; }); break;
      case Action::kGreaterEqual: with_strip([](V v, V x) { return v >= x; }); break;
      case Action::kEqual: with_strip([](V v, V x) { return v == x; }); break;
      case Action::kIntAdd: with_words(plus); break;
      case Action::kIntAddScalar: with_word(plus); break;
      case Action::kIntSubtract: with_words(minus); break;
      case Action::kIntSubtractScalar: with_word(minus); break;
      case Action::kIntSubtractFrom: with_words(from); break;
      case Action::kIntSubtractFromScalar: with_word(from); break;
      case Action::kIntLess: with_ints([](I v, I x) { return v < x; }); break;
      case Action::kIntGreater: with_ints([](I v, I x) { return v > x; }); break;
      case Action::kIntEqual: with_ints([](I v, I x) { return v == x; }); break;
      case Action::kBitAnd: with_ints([](I v, I x) { return v & x; }); break;
      case Action::kBitOr: with_ints([](I v, I x) { return v | x; }); break;
      case Action::kBitXor: with_ints([](I v, I x) { return v ^ x; }); break;

      case Action::kTimesPlus: with_strips(times_plus); break;
      case Action::kTimesScalarPlus: with_field_and_strip(0, times_plus); break;
      case Action::kSquarePlus: with_strip([](V v, V x) { return multiply_add(v, v, x); }); break;
      case Action::kPlusProduct: with_strips(plus_product); break;
      case Action::kPlusScaled: repeated([&] { with_field_and_strip(1, plus_product); }); break;
      case Action::kSelect: with_strips([](V v, V x, V y) { return choose(v, x, y); }); break;
      case Action::kKeepIf: with_strips([](V v, V x, V y) { return choose(x, v, y); }); break;
      case Action::kKeepUnless: with_strips([](V v, V x, V y) { return choose(x, y, v); }); break;
      case Action::kPlusDistance:
        repeated([&] { with_field_and_strip(0, plus_square_of_difference); });
        break;
      case Action::kPlusKeptDistance: repeated([&] { plus_kept_square(minus); }); break;
      case Action::kPlusKeptOpposite: repeated([&] { plus_kept_square(from); }); break;

      case Action::kSetState: each([&, to = state()](size_t i) { to[i] = a[i]; }); break;
      case Action::kAddToState: each([&, sum = state()](size_t i) { sum[i] += a[i]; }); break;
      case Action::kAddProductToState: repeated(add_product_to_state); break;
      case Action::kAddScaledToState:
        each([&, sum = state(), s = field(0)](size_t i) { sum[i] = multiply_add(a[i], s, sum[i]); });
        break;
      case Action::kAddIntToState:
        each([&, sum = state()](size_t i) {
          sum[i] = bit_cast<V>(bit_cast<U>(sum[i]) + bit_cast<U>(a[i]));
        });
        break;
      case Action::kNegateAndWatch:
        alone([](V v) { return -v; });
        [[fallthrough]];
      case Action::kWatch:
        if (in_every_lane([](V v, V limit) { return v <= limit; })) break;
        return leave();
      case Action::kWatchInt:
        if (in_every_lane([](V v, V limit) { return bit_cast<I>(v) < bit_cast<I>(limit); })) break;
        return leave();
      case Action::kAddExponential:
      case Action::kCall: return leave();
      default: __builtin_unreachable();
    }
    // clang-format on
    if (now->store) store(now->store);
  }
}

template <class T, size_t kVectors>
[[gnu::flatten]] void add_exponentials(const Vec<T>* values, Vec<T>* max) {
#pragma GCC unroll 4
  for (size_t i = 0; i < kVectors; ++i) max[kVectors + i] += exp(values[i] - max[i]);
}

}  // namespace

template <class T, size_t kVectors>
void interpret(const Run& run) {
  Vec<T>* const accumulator = reinterpret_cast<Vec<T>*>(run.frame);
  for (size_t i = 0; i < kVectors; ++i) accumulator[i] = Vec<T>{};
  Cursor cursor = {run.code, run.points, run.states, 0};
  while (const Instruction* now = run_in_registers<T, kVectors>(run, cursor)) {
    if (now->action == Action::kCall) {
      call_step<T>(*now, run, kVectors);
    } else if (now->action == Action::kAddExponential) {
      add_exponentials<T, kVectors>(accumulator,
                                    reinterpret_cast<Vec<T>*>(cursor.states + now->to));
    } else {
      run.notify(run, cursor.states + now->to, accumulator, cursor.done);
    }
  }
}

template void interpret<float, kShortStripVectors>(const Run&);
template void interpret<float, kStripVectors>(const Run&);
template void interpret<double, kStripVectors>(const Run&);

}  // namespace jmo::cpu::JMO_ISA
