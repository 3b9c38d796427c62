#include "csrc/cpu/attention/function_plan.h"

namespace jmo::cpu {
namespace {

using P = AttentionProblem;

// Masking this many pairs repays waking a thread.
constexpr double kThreadPairs = 1 << 16;

Code code_of(const std::optional<Program>& program, size_t strip_bytes) {
  if (!program) return {};
  std::vector<Fold> folds;
  for (const int64_t result : program->results) {
    folds.push_back(
        {Action::kSetState, {result}, uint32_t(folds.size() * kTileKeys * sizeof(float))});
  }
  Code code = schedule(*program, folds, P::kOfQuery, strip_bytes);
  // The score differs from row to row, so the code itself fills that strip.
  const auto score = std::find_if(
      code.sources.begin(), code.sources.end(),
      [](const Source& source) { return source.group == P::kOfKey && source.word == 0; });
  if (score == code.sources.end()) return code;
  Instruction load = {};
  load.action = Action::kLoadInput, load.store = score->offset;
  code.instructions.insert(code.instructions.begin(), load);
  code.sources.erase(score);
  return code;
}

Function view_of(const Code& code) {
  if (code.instructions.empty()) return {};
  return {code.instructions.data(), code.instructions.size(), code.sources.data(),
          code.sources.size(), code.frame_bytes};
}

}  // namespace

FunctionPlan::FunctionPlan(const P& problem, const AttentionKernels& kernels,
                           const ThreadPool& pool)
    : problem_(problem),
      score_(code_of(problem.score_function, kernels.strip_bytes)),
      mask_(code_of(problem.mask_function, kernels.strip_bytes)),
      span_heads_(problem.masked_heads()) {
  if (problem.mask_function) find_spans(kernels, pool);
}

Attention FunctionPlan::call() const {
  Attention call = attention_of(problem_);
  call.score_function = view_of(score_), call.mask_function = view_of(mask_);
  call.spans = spans_.get(), call.span_heads = span_heads_;
  return call;
}

void FunctionPlan::find_spans(const AttentionKernels& kernels, const ThreadPool& pool) {
  const AttentionShape& shape = problem_.shape;
  Attention without_spans = call();
  const int step = without_spans.most_rows = std::min(shape.queries, kGradientRows);
  const uint64_t units = shape.batch * span_heads_, blocks = pieces(shape.queries, step);
  const double worth = double(units) * shape.queries * shape.keys / kThreadPairs + 1;
  const uint64_t workers = concurrency(pool, std::min<double>(worth, units * blocks));
  const Slots scratch(workers, kernels.scratch_bytes(without_spans));
  const Entries entries(problem_);
  spans_.reset(new Span[units * shape.queries]);
  share_tasks(pool, workers, units * blocks, [&](uint64_t task, uint64_t worker) {
    const uint64_t unit = task / blocks;
    const Range rows = piece({0, shape.queries}, step, task % blocks);
    kernels.find_spans(without_spans,
                       {entries[unit / span_heads_], int(unit % span_heads_), 1, rows},
                       &spans_[unit * shape.queries + rows.begin], scratch[worker]);
  });
}

}  // namespace jmo::cpu
