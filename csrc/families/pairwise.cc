#include "csrc/families/pairwise.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <tuple>

#include "csrc/families/problem.h"

namespace jmo {
namespace {

bool has_positions(const Call& call, const Operand&) { return info(op_of(call)).indexed; }

void require(bool holds, const std::string& what) {
  if (!holds) throw InvalidArgument(what);
}

// Gives the size of an axis, which is counted from the end.
uint64_t size_before_end(const Argument& array, size_t axis) {
  return array.shape.end()[-int(axis)];
}

// Counts the batch entries of an array that has `rank` other axes.
uint64_t entries_in(const Argument& array, size_t rank) {
  return std::accumulate(array.shape.begin(), array.shape.end() - rank, uint64_t{1},
                         std::multiplies());
}

PairwiseProblem::Words words_in(const Call& call, const char* name, bool is_points,
                                const Program& program, int64_t read) {
  const Argument& array = call[name];
  const auto refuse = [&](const std::string& why) {
    throw InvalidArgument(std::string("the ") + name + why);
  };
  const int64_t fields = array.shape.back();
  if (info(array.dtype).bytes != program.word_bytes()) refuse(" must hold the formula's words");
  if (fields < read) refuse(" lack words that the formula reads");
  if (is_points && (fields < 1 || fields > Program::kMaxFields)) {
    refuse(" must have from 1 to " + std::to_string(Program::kMaxFields) + " fields");
  }
  const uint64_t entries = entries_in(array, 1 + is_points);
  if (entries != 1 && entries != entries_in(call["values"], 3)) {
    refuse(" must have all the batch entries, or only one");
  }
  const uint64_t stride = entries == 1 ? 0 : fields * (is_points ? size_before_end(array, 2) : 1);
  return {array, static_cast<uint64_t>(fields), stride};
}

// Tells whether some word of the operands is read both as a float and as an int.
bool mixes_types(const Program& program) {
  std::vector<std::tuple<int64_t, int64_t, int64_t, bool>> stretches;
  for (const Statement& s : program.steps) {
    if (s.is_input()) stretches.emplace_back(s.group(), s.field(), 1, s.is_float());
    if (s.is_read()) {
      stretches.emplace_back(PairwiseProblem::kShared, s.table_start(), s.table_size(),
                             s.is_float());
    }
  }
  std::sort(stretches.begin(), stretches.end());
  int64_t ends[Program::kGroups][2] = {};
  for (const auto& [group, start, size, is_float] : stretches) {
    if (start < ends[group][!is_float]) return true;
    ends[group][is_float] = std::max(ends[group][is_float], start + size);
  }
  return false;
}

DType dtype_of_results(const Program& program) {
  if (program.gives_floats()) return program.float_bits == 32 ? DType::kF32 : DType::kF64;
  return program.int_bits == 32 ? DType::kS32 : DType::kS64;
}

}  // namespace

const Signature& PairwiseProblem::kSignature = *new Signature{
    "jax_metal_ops_pairwise",
    {{"rows", Role::kInput, "*batch? rows row_fields"},
     {"columns", Role::kInput, "*batch? columns column_fields"},
     {"tables", Role::kInput, "*batch? words"},
     {"values", Role::kResult, "*batch rows results slots"},
     {"positions", Role::kResult, "*batch rows results slots", DType::kS32, has_positions},
     kWorkspace}};

PairwiseProblem::PairwiseProblem(const Call& call)
    : call(call),
      op(op_in(call, Family::kPairwise)),
      program(call.attribute<Shape>("formula")),
      rows(words_in(call, "rows", true, program, program.fields[kRow])),
      columns(words_in(call, "columns", true, program, program.fields[kColumn])),
      tables(words_in(call, "tables", false, program,
                      std::max(program.fields[kShared], program.table_words))),
      entries(entries_in(call["values"], 3)),
      row_count(size_before_end(rows.array, 2)),
      column_count(size_before_end(columns.array, 2)),
      results(size_before_end(call["values"], 2)),
      slots(size_before_end(call["values"], 1)) {
  call["values"].expect(dtype_of_results(program));
  // The CPU widens such floats in place, so an int would not see the bits that the caller gave.
  require(program.float_bits == program.int_bits || !mixes_types(program),
          "a word that holds a narrower float must not be read as an int");
  require(results == program.results.size(), "the values must have an entry for each result");
  require(0 < column_count && column_count <= INT32_MAX, "there must be 1 to 2^31 - 1 columns");
  require(program.gives_floats() || info(op).takes != Takes::kFloats, "the op needs floats");
  if (op == Op::kPairwiseTopK) {
    require(0 < slots && slots <= std::min(column_count, kMostSelected),
            "k must be at least 1, and at most " + std::to_string(kMostSelected) +
                " and the number of columns");
  } else {
    require(slots == info(op).values, "the last axis of the values does not suit the op");
  }
}

// Top-k joins a key and a position into 64 bits.
bool PairwiseProblem::has_gpu_kernel() const {
  const bool is_narrow = info(call["values"].dtype).bytes == 4;
  return program.float_bits == 32 &&
         (op != Op::kPairwiseTopK || (is_narrow && results * slots <= kMostSelectedOnGpu));
}

std::vector<Factors> PairwiseProblem::terms() const {
  std::vector<Factors> all;
  for (const int64_t result : program.results) {
    all.push_back(op == Op::kPairwiseSum ? program.factors_of(result) : Factors{result});
  }
  return all;
}

uint64_t PairwiseProblem::pair_cost() const {
  const uint64_t fold = op == Op::kPairwiseStatistics ? 10 : op == Op::kPairwiseSum ? 1 : 3;
  return program.cost * (program.int_bits / 32) + results * fold;
}

uint64_t PairwiseProblem::block_step(uint64_t blocks) const {
  if (op != Op::kPairwiseTopK) return 1;
  uint64_t step = blocks * 5 / 8 + 1;  // Near the golden ratio, the blocks are evenly spread.
  while (std::gcd(step, blocks) != 1) ++step;
  return step;
}

}  // namespace jmo
