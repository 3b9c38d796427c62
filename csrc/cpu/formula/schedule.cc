// The scheduler takes the steps in the program's order, and chooses for each the action that uses
// what the accumulator already holds. Only then is it known which values are ever read from the
// frame, so a second pass adds their stores, and gives them strips.
#include "csrc/cpu/formula/schedule.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

namespace jmo::cpu {
namespace {

using A = Action;
constexpr int64_t kNone = -1, kZeros = -2;

struct Operand {
  int64_t step = kNone;
  bool is_field = false;  // It is a field of the point, and not a strip.
};

// An instruction whose operands are still steps.
struct Draft {
  Action action;
  std::array<Operand, 2> operands = {};
  int64_t leaves = kNone;  // It leaves this step's value in the accumulator.
  int64_t writes = kNone;  // It writes this step's value to the frame.
  uint32_t state = 0;
  int64_t loads = kNone;  // It first loads this step's value, or zeros, into the accumulator.
};

// The actions for a step with two operands. The first of each pair has the step's first operand in
// the accumulator, and the other has its second.
struct Binary {
  Step step;
  std::array<Action, 2> with_strip;
  std::optional<std::array<Action, 2>> with_field = {};
};

constexpr Binary kBinaries[] = {
    {Step::kAdd, {A::kAdd, A::kAdd}, {{A::kAddScalar, A::kAddScalar}}},
    {Step::kSubtract,
     {A::kSubtract, A::kSubtractFrom},
     {{A::kSubtractScalar, A::kSubtractFromScalar}}},
    {Step::kMultiply, {A::kMultiply, A::kMultiply}, {{A::kMultiplyScalar, A::kMultiplyScalar}}},
    {Step::kDivide, {A::kDivide, A::kDivideInto}},
    {Step::kMaximum, {A::kMaximum, A::kMaximum}},
    {Step::kMinimum, {A::kMinimum, A::kMinimum}},
    {Step::kLess, {A::kLess, A::kGreater}},
    {Step::kLessEqual, {A::kLessEqual, A::kGreaterEqual}},
    {Step::kEqual, {A::kEqual, A::kEqual}},
    {Step::kIntAdd, {A::kIntAdd, A::kIntAdd}, {{A::kIntAddScalar, A::kIntAddScalar}}},
    {Step::kIntSubtract,
     {A::kIntSubtract, A::kIntSubtractFrom},
     {{A::kIntSubtractScalar, A::kIntSubtractFromScalar}}},
    {Step::kIntLess, {A::kIntLess, A::kIntGreater}},
    {Step::kIntEqual, {A::kIntEqual, A::kIntEqual}},
    {Step::kBitAnd, {A::kBitAnd, A::kBitAnd}},
    {Step::kBitOr, {A::kBitOr, A::kBitOr}},
    {Step::kBitXor, {A::kBitXor, A::kBitXor}},
};

constexpr std::pair<Step, Action> kUnaries[] = {{Step::kNegate, A::kNegate},
                                                {Step::kAbs, A::kAbs},
                                                {Step::kSqrt, A::kSqrt},
                                                {Step::kRoundToF32, A::kRoundToF32},
                                                {Step::kToFloat, A::kToFloat}};

class Drafter {
 public:
  Drafter(const Program& program, const std::vector<Fold>& folds, int point_group)
      : steps_(program.steps), point_group_(point_group), is_wide_(program.int_bits == 64) {
    std::vector<Factors> values;
    for (const Fold& fold : folds) values.push_back(fold.value);
    const std::vector<bool> needed = program.needed_for(values);
    drafts.reserve(2 * steps_.size() + folds.size());
    // Each fold comes as soon as its factors are known, and otherwise keeps its place in the list.
    std::vector<std::pair<int64_t, const Fold*>> waiting;
    for (const Fold& f : folds) waiting.push_back({std::max(f.value.first, f.value.second), &f});
    std::sort(waiting.begin(), waiting.end());
    auto next = waiting.begin();
    for (int64_t i = 0; next != waiting.end(); ++i) {
      // A difference of two inputs waits for its first use, which may be able to absorb it.
      if (needed[i] && steps_[i].operand_count() && !is_difference(i)) compute(i);
      for (; next != waiting.end() && next->first == i; ++next) fold(*next->second);
    }
  }

  std::vector<Draft> drafts;

 private:
  bool is_field(int64_t i) const {
    return steps_[i].is_input() && steps_[i].group() == point_group_;
  }

  bool is_difference(int64_t i) const {
    const auto [a, b, _] = steps_[i].arguments;
    return steps_[i].step == Step::kSubtract && is_field(a) != is_field(b) &&
           !steps_[a].operand_count() && !steps_[b].operand_count();
  }

  bool is_waiting(int64_t i) const { return is_difference(i) && !is_done_[i]; }

  void add(Draft draft) {
    if (draft.leaves != kNone) is_done_[held_ = draft.leaves] = true;
    if (draft.writes != kNone) is_done_[draft.writes] = true;
    draft.loads = std::exchange(to_load_, kNone);
    drafts.push_back(draft);
  }

  Operand field(int64_t i) const { return {i, true}; }

  // Names a value as a strip. A field must first be spread over one.
  Operand strip(int64_t i) {
    if (is_field(i) && !is_done_[i]) add({A::kSplat, {field(i)}, kNone, i});
    return {i};
  }

  void hold(int64_t i) {
    if (held_ == i) return;
    if (is_field(i)) {
      add({A::kLoadScalar, {field(i)}});
    } else {
      to_load_ = i;
    }
    held_ = i;
  }

  void prepare(int64_t i) {
    if (i != kNone && is_waiting(i)) compute(i);
  }

  void compute(int64_t i) {
    if (compute_distance(i)) return;
    const Statement& statement = steps_[i];
    const auto [a, b, c] = statement.arguments;
    for (size_t k = 0; k < statement.operand_count(); ++k) prepare(statement.arguments[k]);
    if (statement.step == Step::kFma) return compute_fma(i, a, b, c);
    if (statement.step == Step::kFloatSelect || statement.step == Step::kIntSelect) {
      if (held_ == b) return add({A::kKeepIf, {strip(a), strip(c)}, i});
      if (held_ == c) return add({A::kKeepUnless, {strip(a), strip(b)}, i});
      hold(a);
      return add({A::kSelect, {strip(b), strip(c)}, i});
    }
    if (statement.step == Step::kMultiply && a == b) {
      hold(a);
      return add({A::kSquare, {}, i});
    }
    for (const auto& [step, action] : kUnaries) {
      if (step != statement.step || (step == Step::kToFloat && is_wide_)) continue;
      hold(a);
      return add({action, {}, i});
    }
    for (const Binary& binary : kBinaries) {
      if (binary.step == statement.step) return compute_binary(i, binary, a, b);
    }
    Draft call = {A::kCall, {}, i};
    for (size_t k = 0; k < std::min(statement.operand_count(), call.operands.size()); ++k) {
      if (statement.arguments[k] != held_) call.operands[k] = strip(statement.arguments[k]);
    }
    add(call);
  }

  // Joins a difference of two inputs, its square and a sum, which are most of a distance.
  bool compute_distance(int64_t i) {
    const auto [d, again, sum] = steps_[i].arguments;
    const Step step = steps_[i].step;
    if ((step != Step::kMultiply && step != Step::kFma) || d != again || !is_waiting(d)) {
      return false;
    }
    const auto [first, second, _] = steps_[d].arguments;
    const bool is_opposite = is_field(second);
    const std::array<Operand, 2> operands = {field(is_opposite ? second : first),
                                             strip(is_opposite ? first : second)};
    const bool is_kept = last_user_[d] > i;
    if (step == Step::kMultiply) {
      to_load_ = kZeros;
    } else if (sum == d) {
      return false;
    } else {
      prepare(sum);
      hold(sum);
    }
    const Action kept = is_opposite ? A::kPlusKeptOpposite : A::kPlusKeptDistance;
    add({is_kept ? kept : A::kPlusDistance, operands, i, is_kept ? d : kNone});
    return true;
  }

  void compute_binary(int64_t i, const Binary& binary, int64_t a, int64_t b) {
    // A field is best left as the operand if the action can take one, and otherwise best held.
    if (held_ != a && held_ != b) hold(is_field(binary.with_field ? a : b) ? b : a);
    const bool is_swapped = held_ != a;
    const int64_t other = is_swapped ? a : b;
    if (binary.with_field && is_field(other)) {
      return add({(*binary.with_field)[is_swapped], {field(other)}, i});
    }
    add({binary.with_strip[is_swapped], {strip(other)}, i});
  }

  void compute_fma(int64_t i, int64_t a, int64_t b, int64_t c) {
    if (held_ != a && held_ != b) {
      hold(c);
      if (is_field(a)) std::swap(a, b);
      if (is_field(b)) return add({A::kPlusScaled, {strip(a), field(b)}, i});
      return add({A::kPlusProduct, {strip(a), strip(b)}, i});
    }
    if (a == b) return add({A::kSquarePlus, {strip(c)}, i});
    const int64_t other = held_ == a ? b : a;
    if (is_field(other)) return add({A::kTimesScalarPlus, {field(other), strip(c)}, i});
    add({A::kTimesPlus, {strip(other), strip(c)}, i});
  }

  void fold(const Fold& fold) {
    auto [first, second] = fold.value;
    prepare(first);
    prepare(second);
    if (second != kNone && held_ == second) std::swap(first, second);
    hold(first);
    Draft draft = {fold.action};
    if (second != kNone) {
      draft = is_field(second) ? Draft{A::kAddScaledToState, {field(second)}}
                               : Draft{A::kAddProductToState, {strip(second)}};
    }
    draft.state = fold.state;
    add(draft);
  }

  // Steps that are not needed count too, because a fold may take the factors of one.
  std::vector<int64_t> last_users() const {
    std::vector<int64_t> users(steps_.size(), kNone);
    for (size_t i = 0; i < steps_.size(); ++i) {
      for (size_t k = 0; k < steps_[i].operand_count(); ++k) users[steps_[i].arguments[k]] = i;
    }
    return users;
  }

  const std::vector<Statement>& steps_;
  const int point_group_;
  const bool is_wide_;
  const std::vector<int64_t> last_user_ = last_users();
  std::vector<bool> is_done_ = std::vector<bool>(steps_.size());
  int64_t held_ = kNone;
  int64_t to_load_ = kNone;
};

uint64_t bits_of_constant(const Program& program, const Statement& constant) {
  if (!constant.is_float() || program.word_bytes() == 8) return constant.arguments[0];
  const auto narrow = static_cast<float>(constant.float_value());
  uint32_t bits;
  std::memcpy(&bits, &narrow, sizeof bits);
  return bits;
}

// Gives each value that the code reads a strip of the frame, for as long as it is needed.
class Frame {
 public:
  Frame(const Program& program, const std::vector<Draft>& drafts, int point_group,
        size_t strip_bytes)
      : program_(program), strip_bytes_(strip_bytes) {
    code.frame_bytes = strip_bytes;
    for (size_t at = 0; at < drafts.size(); ++at) {
      if (drafts[at].loads >= 0) last_read_[drafts[at].loads] = at;
      for (const Operand& x : drafts[at].operands) {
        if (x.step != kNone && !x.is_field) last_read_[x.step] = at;
      }
    }
    for (size_t i = 0; i < program.steps.size(); ++i) {
      const Statement& step = program.steps[i];
      if (last_read_[i] == kNone || step.operand_count()) continue;
      if (step.is_input() && step.group() == point_group) continue;
      last_read_[i] = drafts.size();  // The next point needs it again.
      code.sources.push_back(
          step.is_input()
              ? Source{allocate(i), int(step.group()), uint64_t(step.field())}
              : Source{allocate(i), Source::kConstant, bits_of_constant(program, step)});
    }
    code.instructions.reserve(2 * drafts.size() + 1);
    for (size_t at = 0; at < drafts.size(); ++at) place(drafts[at], at);
    for (size_t at = code.instructions.size() - 1; at > 0; --at) {
      const Instruction& next = code.instructions[at];
      Instruction& now = code.instructions[at - 1];
      if (now.action == next.action && !now.store && !next.load) now.repeats = next.repeats + 1;
    }
  }

  Code code;

 private:
  static Instruction instruction(Action action) { return {action, {}, 0, 0, 0, 0, {}, 0, 0}; }

  uint32_t allocate(int64_t step) {
    if (free_.empty()) {
      free_.push_back(code.frame_bytes);
      code.frame_bytes += strip_bytes_;
    }
    offsets_[step] = free_.back();
    free_.pop_back();
    return offsets_[step];
  }

  void place(const Draft& draft, int64_t at) {
    Instruction placed = instruction(draft.action);
    placed.to = draft.state;
    if (draft.writes != kNone) placed.to = allocate(draft.writes);
    if (draft.action == A::kCall) {
      const Statement& step = program_.steps[draft.leaves];
      placed.step = step.step;
      placed.table_start = step.table_start();
      placed.table_size = step.table_size();
    }
    if (draft.loads != kNone) {
      placed.load = draft.loads == kZeros ? Instruction::kZeros : read(draft.loads, at);
    }
    for (size_t k = 0; k < draft.operands.size(); ++k) {
      const auto [step, is_field] = draft.operands[k];
      if (step == kNone) continue;
      placed.operands[k] =
          is_field ? program_.steps[step].field() * program_.word_bytes() : read(step, at);
    }
    if (placed.action == A::kWatch && !placed.load && !code.instructions.empty()) {
      if (const Instruction& last = code.instructions.back();
          last.action == A::kNegate && !last.store) {
        placed.action = A::kNegateAndWatch;
        placed.load = last.load;
        code.instructions.pop_back();
      }
    }
    code.instructions.push_back(placed);
    if (draft.leaves == kNone || last_read_[draft.leaves] <= at) return;
    // A call ends outside the inner loop, which is the one that stores.
    if (draft.action == A::kCall) code.instructions.push_back(instruction(A::kKeep));
    code.instructions.back().store = allocate(draft.leaves);
  }

  // Gives a value's strip, and frees that if this is the last instruction to read it.
  uint32_t read(int64_t step, int64_t at) {
    if (last_read_[step] == at) {
      free_.push_back(offsets_[step]);
      last_read_[step] = kNone;
    }
    return offsets_[step];
  }

  const Program& program_;
  const size_t strip_bytes_;
  std::vector<int64_t> last_read_ = std::vector<int64_t>(program_.steps.size(), kNone);
  std::vector<uint32_t> offsets_ = std::vector<uint32_t>(program_.steps.size());
  std::vector<uint32_t> free_;
};

// Tells whether a step that takes f32 values can give a float that f32 does not hold.
bool may_need_rounding(const Statement& statement) {
  constexpr Step kExact[] = {Step::kNegate,     Step::kAbs,         Step::kRemainder,
                             Step::kMaximum,    Step::kMinimum,     Step::kFloor,
                             Step::kRoundEven,  Step::kRoundToF16,  Step::kRoundToBF16,
                             Step::kRoundToF32, Step::kFloatSelect, Step::kFloatRead};
  return statement.is_float() && statement.operand_count() &&
         std::find(std::begin(kExact), std::end(kExact), statement.step) == std::end(kExact);
}

// Beside 64-bit ints, the lanes hold f32 values as doubles. The extra digits would change what
// comparisons and casts give, so this adds a rounding after each step that could make any.
void round_every_step(Program& program, std::vector<Fold>& folds) {
  std::vector<int64_t> moved;
  for (Statement statement : std::exchange(program.steps, {})) {
    for (size_t k = 0; k < statement.operand_count(); ++k) {
      statement.arguments[k] = moved[statement.arguments[k]];
    }
    program.steps.push_back(statement);
    const int64_t place = program.steps.size() - 1;
    if (may_need_rounding(statement)) program.steps.push_back({Step::kRoundToF32, {place}});
    moved.push_back(program.steps.size() - 1);
  }
  for (int64_t& result : program.results) result = moved[result];
  for (Fold& fold : folds) {
    const auto [first, second] = fold.value;
    fold.value = {moved[first], second == kNone ? kNone : moved[second]};
  }
  program.float_bits = program.int_bits;
}

}  // namespace

Code schedule(const Program& program, const std::vector<Fold>& folds, int point_group,
              size_t strip_bytes) {
  if (program.float_bits < program.int_bits) {
    Program wide = program;
    std::vector<Fold> moved = folds;
    round_every_step(wide, moved);
    return schedule(wide, moved, point_group, strip_bytes);
  }
  const Drafter drafter(program, folds, point_group);
  return Frame(program, drafter.drafts, point_group, strip_bytes).code;
}

}  // namespace jmo::cpu
