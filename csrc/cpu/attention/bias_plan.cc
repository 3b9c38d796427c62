// Cuts the gradient of attention's bias into tasks. Each task owns a tile of the gradient, and
// recomputes every block of scores that is summed into that tile. If there are few tiles, their
// terms are also cut into parts.
#include "csrc/cpu/attention/gradient_plan.h"

namespace jmo::cpu {
namespace {

// One axis of the scores, which the bias's gradient either keeps or sums over.
struct Axis {
  uint64_t kept;
  uint64_t summed;

  Axis(uint64_t size, uint64_t stride) : kept(stride ? size : 1), summed(stride ? 1 : size) {}

  // Returns the position along this axis, and removes its digit from the numbers of a tile and of
  // one of its terms.
  uint64_t take(uint64_t& tile, uint64_t& term) const {
    const uint64_t position = tile % kept + term % summed;
    tile /= kept, term /= summed;
    return position;
  }
};

}  // namespace

void GradientPlan::sum_bias_gradient() const {
  const Strides& strides = shape_.bias_gradient;
  std::vector<Axis> axes = {{uint64_t(pieces(shape_.keys, kTileKeys)), 1},
                            {uint64_t(pieces(shape_.queries, kGradientRows)), strides.query},
                            {uint64_t(shape_.heads), strides.head}};
  for (int i = 0; i < shape_.batch_rank; ++i) {
    axes.emplace_back(shape_.batch_sizes[i], strides.batch_axes >> i & 1);
  }
  uint64_t tiles = 1, terms = 1;
  for (const Axis& axis : axes) tiles *= axis.kept, terms *= axis.summed;
  const auto locate = [&](uint64_t tile, uint64_t term) {
    const Range keys = piece({0, shape_.keys}, kTileKeys, axes[0].take(tile, term));
    const Range queries = piece({0, shape_.queries}, kGradientRows, axes[1].take(tile, term));
    const int head = axes[2].take(tile, term);
    uint64_t entry = 0;
    for (uint64_t i = 3, unit = 1; i < axes.size(); unit *= axes[i].kept * axes[i].summed, ++i) {
      entry += axes[i].take(tile, term) * unit;
    }
    return std::pair(Block{entries_[entry], head, 1, queries}, keys);
  };

  const uint64_t parts = std::clamp<uint64_t>(kEnoughTasks / tiles, 1, terms);
  const size_t pitch = kernels_.pitch(std::min(shape_.keys, kTileKeys));
  const size_t floats = pitch * (strides.query ? std::min(shape_.queries, kGradientRows) : 1);
  const Slots slots(parts > 1 ? tiles * parts : threads_, floats * sizeof(float));
  std::vector<std::atomic<uint64_t>> parts_done(parts > 1 ? tiles : 0);
  share_tasks(pool_, threads_, tiles * parts, [&](uint64_t task, uint64_t worker) {
    const uint64_t tile = task / parts, part = task % parts;
    const auto sums_of = [&](uint64_t part) {
      return slots[parts > 1 ? tile * parts + part : worker];
    };
    std::fill_n(sums_of(part), floats, 0.0f);
    for (uint64_t term = part; term < terms; term += parts) {
      const auto [block, keys] = locate(tile, term);
      kernels_.add_score_gradient(call_, block, keys, sums_of(part), strides.query ? pitch : 0,
                                  scratch_[worker]);
    }
    if (parts > 1 && ++parts_done[tile] < parts) return;
    const float* sums = add_parts(parts, floats, sums_of);
    const auto [block, keys] = locate(tile, 0);
    const uint64_t first = problem_.start(block.entry.index, strides) + block.head * strides.head +
                           block.rows.begin * strides.query + keys.begin;
    for (int i = 0; i < (strides.query ? length(block.rows) : 1); ++i) {
      kernels_.write_row(sums + i * pitch, length(keys), 1, call_.bias_gradient,
                         first + i * strides.query);
    }
  });
}

}  // namespace jmo::cpu
