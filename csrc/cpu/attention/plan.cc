// Cuts attention's forward pass into tasks. A task takes a block of rows, and a part of their keys.
#include "csrc/cpu/attention/function_plan.h"
#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/planners.h"

namespace jmo::cpu {
namespace {

constexpr int kMostRows = 512;  // At most this many rows share the cost of reading a tile of keys.
constexpr int kLeastRows = 2 * kBandRows;
constexpr int kLeastPartKeys = 2 * kTileKeys;
constexpr int kBlocksPerThread = 6;

// In decoding, a task takes adjacent key heads together, up to a page for each key, so that it
// reads memory in order.
constexpr int kPageBytes = 4096;

// Decoding's tiles are short, because the cache must hold the next tile too.
constexpr int kDecodingTileBytes = 32 << 10;
constexpr int kLeastTileKeys = 16;

class ForwardPlan {
 public:
  explicit ForwardPlan(const AttentionProblem& problem)
      : problem_(problem),
        kernels_(selectors().attention),
        shape_(problem.shape),
        entries_(problem),
        call_(attention_of(problem)),
        rows_(shape_.queries * call_.group) {
    const int most_parts = std::max(shape_.keys / kLeastPartKeys, 1);
    if (call_.few_rows) {
      const uint64_t spare = shape_.batch * shape_.key_heads * most_parts / (kEnoughTasks / 4);
      const int head_bytes =
          std::max(shape_.head_size, shape_.value_size) * info(problem.dtype).bytes;
      const int most =
          std::clamp<uint64_t>(spare, 1, std::min(kPageBytes / head_bytes, kMostRows / rows_));
      bundle_ = pieces(shape_.key_heads, pieces(shape_.key_heads, most));
      const int keys =
          kDecodingTileBytes / (bundle_ * head_bytes) / kLeastTileKeys * kLeastTileKeys;
      call_.step_keys = std::clamp(keys, kLeastTileKeys, kTileKeys);
    }
    bundles_ = pieces(shape_.key_heads, bundle_);
    const uint64_t blocks = shape_.batch * bundles_ * pieces(rows_, kLeastRows);
    const uint64_t wanted = call_.few_rows ? kEnoughTasks : kEnoughTasks / 2;
    parts_ = std::clamp<uint64_t>(wanted / blocks, 1, most_parts);
  }

  const char* strategy() const {
    return call_.few_rows ? "decoding" : parts_ > 1 ? "split_attention" : "attention";
  }

  void run(const ThreadPool& pool) const {
    const uint64_t threads = entries_.threads(pool, 2);
    const int step = block_rows(threads), per_head = pieces(rows_, step);
    const uint64_t units = shape_.batch * bundles_, blocks = units * per_head;
    const FunctionPlan functions(problem_, kernels_, pool);
    Attention call = functions.call();
    call.step_keys = call_.step_keys;
    call.most_rows = std::min(step, rows_) * bundle_;

    // Later rows start first, because under a causal mask they take longest. If there are enough
    // key heads to even that out, the blocks of each key head stay together, so that its keys are
    // still in the cache.
    const bool together = units >= threads * kBlocksPerThread;
    const auto block_at = [&](uint64_t index) -> Block {
      const uint64_t unit = together ? index / per_head : index % units;
      const int turn = together ? index % per_head : index / units;
      const Range heads = piece({0, shape_.key_heads}, bundle_, unit % bundles_);
      return {entries_[unit / bundles_], heads.begin * call.group, call.group,
              piece({0, rows_}, step, per_head - 1 - turn), length(heads)};
    };
    const uint64_t tasks = blocks * parts_, workers = std::min(threads, tasks);
    const Slots scratch(workers, kernels_.scratch_bytes(call));
    const Slots states(parts_ > 1 ? tasks : workers, kernels_.state_bytes(call));
    std::vector<std::atomic<int>> parts_done(parts_ > 1 ? blocks : 0);
    share_tasks(pool, workers, tasks, [&](uint64_t task, uint64_t worker) {
      const uint64_t index = task / parts_, first = parts_ > 1 ? index * parts_ : worker;
      const Block block = block_at(index);
      const int part = task % parts_;
      kernels_.attend(call, block, part_of(block.entry, part), states[first + part],
                      scratch[worker]);
      if (parts_ == 1 || ++parts_done[index] == parts_) {
        kernels_.finish(call, block, states[first], parts_, scratch[worker]);
      }
    });
  }

 private:
  // Returns the rows in a block. A block is a whole number of bands, so its size can depend on the
  // threads without changing any bit.
  int block_rows(uint64_t threads) const {
    const uint64_t wanted = threads > 1 ? threads * kBlocksPerThread : 1;
    const int cuts = pieces(wanted, shape_.batch * bundles_ * parts_);
    const int blocks = std::max(cuts, pieces(rows_, kMostRows));
    return std::max(round_up(pieces(rows_, blocks), kBandRows), kLeastRows);
  }

  // Returns the keys of one part. Only the live keys are shared among the parts.
  Range part_of(const Entry& entry, int part) const {
    const Range keys = keys_seen(entry, {0, shape_.queries});
    const int step = round_up(pieces(length(keys), parts_), kTileKeys);
    return piece(keys, std::max(step, kLeastPartKeys), part);
  }

  const AttentionProblem& problem_;
  const AttentionKernels& kernels_;
  const AttentionShape& shape_;
  const Entries entries_;
  Attention call_;
  const int rows_;  // Each key head has this many rows.
  int bundle_ = 1;  // A block has this many key heads.
  int bundles_;
  int parts_;
};

}  // namespace

Job plan(const AttentionProblem& problem) {
  const ForwardPlan plan(problem);
  return {plan.strategy(), [plan](const ThreadPool& pool) { plan.run(pool); }};
}

}  // namespace jmo::cpu
