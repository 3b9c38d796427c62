// The forward pass of attention on the CPU. For each tile of keys it multiplies the queries by the
// keys, updates an online softmax, and multiplies the weights by the values.

#include "csrc/cpu/attention/passes.h"
#include "csrc/cpu/attention/rows.h"
#include "csrc/cpu/simd/elements.h"
#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA::attention {
namespace {

// Returns the factor by which the weights are multiplied, so that the weighted sums of the values
// stay finite.
float weight_unit(const Attention& call) { return 1.0f / float(1 << call.shape.headroom); }

// The state of one row's softmax over the keys so far.
struct Running {
  Floats totals;  // The lanes add up to the sum of exp(score - row_max).
  float row_max;
  bool has_keys;

  // Returns the value to subtract from the scores. It is never -inf, because -inf - -inf would be
  // NaN.
  Floats origin() const { return splat(row_max == kLowest<float> ? 0 : row_max); }

  // Raises the max to at least `top`. Returns the factor that rescales what was summed under the
  // old max.
  float raise(float top) {
    const float old = row_max;
    row_max = larger(old, top);
    const Floats factor = exp(old - origin());
    totals *= factor;
    return factor[0];
  }
};

struct State {
  State(const Attention& call, Arena& arena)
      : running(arena.take<Running>(call.most_rows)),
        sums(arena.matrix(call.most_rows, call.shape.value_size)) {}

  Running* running;
  Matrix sums;  // These sum exp(score - row_max) * value, times weight_unit().
};

class Forward {
 public:
  Forward(const Attention& call, Arena& arena)
      : call_(call),
        rows_(call, arena),
        keys_(call, call.shape.head_size, arena),
        values_(arena.matrix(tile_keys(call), call.shape.value_size)),
        queries_(arena.matrix(call.most_rows, call.shape.head_size)),
        weights_(arena.matrix(smaller(call.most_rows, kBandRows), tile_keys(call))) {}

  void attend(const Block& block, Range keys, const State& state) {
    rows_.describe(block);
    const int count = rows_.all().end;
    state.sums.clear(count);
    for (int i = 0; i < count; ++i) state.running[i] = {Floats{}, kLowest<float>, false};
    Range seen = call_.spans ? Range{} : keys_seen(block);
    for (int i = 0; call_.spans && i < count; ++i) seen = hull(seen, rows_[i].keys);
    seen = overlap(keys, seen);
    if (is_empty(seen)) return;
    for (int i = 0; i < count; ++i) {
      rows_.prefetch_ahead(call_.query, i);
      rows_.load_row(call_.query, i, queries_[i]);
    }
    // Tiles are counted from the start of the part, so that a row's bits do not depend on which
    // block it is in.
    const int step = call_.step_keys;
    for (int i = (seen.begin - keys.begin) / step; keys.begin + i * step < seen.end; ++i) {
      const Range tile = piece(keys, step, i);
      const Range live = rows_.enter(tile);
      if (is_empty(live)) continue;
      if (call_.few_rows) look_ahead(block, length(live), overlap(seen, piece(keys, step, i + 1)));
      for (int key_head = 0; key_head < block.key_heads; ++key_head) {
        fold_tile(block, key_head, tile.begin, state);
      }
    }
  }

 private:
  void look_ahead(const Block& block, int live_keys, Range next) {
    HeadRows keys = head_rows(call_, call_.key, block.entry, block.head, next.begin);
    HeadRows values = head_rows(call_, call_.value, block.entry, block.head, next.begin);
    const int work = rows_.all().end * live_keys * (keys.columns + values.columns);
    keys.columns *= block.key_heads, values.columns *= block.key_heads;
    ahead_.aim(keys, values, length(next), work);
  }

  void fold_tile(const Block& block, int key_head, int first_key, const State& state) {
    const Range rows = piece(rows_.all(), length(block.rows), key_head), live = rows_.live(rows);
    if (is_empty(live)) return;
    const int head = block.head + key_head * block.group;
    keys_.read(head_rows(call_, call_.key, block.entry, head, first_key), live);
    const HeadRows from = head_rows(call_, call_.value, block.entry, head, first_key);
    Matrix values = values_;
    if (call_.few_rows) {
      values = view_rows(from, live, values_);
    } else {
      read_rows(from, live, values_);
    }
    for (int band = 0; band * kBandRows < length(rows); ++band) {
      fold_band(piece(rows, kBandRows, band), values, state);
    }
  }

  void fold_band(Range band, Matrix values, const State& state) {
    const Range live = rows_.live(band);
    if (is_empty(live)) return;
    const int count = length(band);
    const QueryRow* rows = &rows_[band.begin];
    Running* running = state.running + band.begin;
    keys_.multiply(weights_, queries_.from(band.begin), count, live, &ahead_);
    if (call_.score_function.code) rows_.apply_function(band, weights_, weights_);

    // The maxima and the exponentials have separate loops, so that no row waits for its own max.
    float factors[kBandRows];
    for (int i = 0; i < count; ++i) {
      factors[i] = 1;
      if (is_empty(rows[i].live)) continue;
      factors[i] = running[i].raise(across_lanes(rows_.score(rows[i], weights_[i]), kLarger)[0]);
      running[i].has_keys = true;
    }
    for (int i = 0; i < count; ++i) {
      clear_around(weights_[i], rows[i].live, live);
      if (is_empty(rows[i].live)) continue;
      exponentiate(weights_[i], rows[i].live, running[i]);
      if (call_.dropout_bits) rows_.draws(rows[i], 1).apply(weights_[i]);
    }
    add(state.sums.from(band.begin),
        {untransposed(weights_.from(0, live.begin)), values.from(live.begin), count, length(live),
         call_.shape.value_size, &ahead_},
        factors);
  }

  void exponentiate(float* scores, Range live, Running& running) const {
    const Floats origin = running.origin();
    const float unit = unit_;
    Floats totals{};
#pragma GCC unroll 2
    for (int j = whole_vectors(live).begin; j < live.end; j += kWidth) {
      const Floats weights = exp(load<float>(scores + j) - origin);
      store(scores + j, weights * unit);
      totals += weights;
    }
    running.totals += totals;
  }

  const Attention& call_;
  const float unit_ = weight_unit(call_);
  Lookahead ahead_;
  QueryRows rows_;
  KeyTile keys_;
  const Matrix values_;
  const Matrix queries_;
  const Matrix weights_;  // This holds the weights of one band.
};

void merge(const State& state, const State& later, int rows, int columns) {
  for (int i = 0; i < rows; ++i) {
    Running &own = state.running[i], other = later.running[i];
    if (!other.has_keys) continue;
    const float own_factor = own.raise(other.row_max), other_factor = other.raise(own.row_max);
    own.totals += other.totals;
    own.has_keys = true;
    for (int j = 0; j < columns; j += kWidth) {
      store(state.sums[i] + j, load<float>(state.sums[i] + j) * own_factor +
                                   load<float>(later.sums[i] + j) * other_factor);
    }
  }
}

}  // namespace

size_t scratch_bytes(const Attention& call) { return Arena::measure<Forward>(call); }
size_t state_bytes(const Attention& call) { return Arena::measure<State>(call); }

void attend(const Attention& call, const Block& block, Range keys, void* state, void* scratch) {
  Arena arena(scratch), saved(state);
  Forward(call, arena).attend(block, keys, State(call, saved));
}

void finish(const Attention& call, const Block& block, void* states, int parts, void* scratch) {
  Arena arena(scratch), saved(states);
  QueryRows rows(call, arena);
  rows.describe(block);
  const int count = rows.all().end, columns = call.shape.value_size;
  const State state(call, saved);
  for (int part = 1; part < parts; ++part) merge(state, State(call, saved), count, columns);
  for (int i = 0; i < count; ++i) {
    rows.prefetch_ahead(call.output, i);
    Running& running = state.running[i];
    float total = across_lanes(running.totals, kPlus)[0], factor = dropout_factor(block.entry);
    const bool has_weights = total != 0;
    if (block.entry.sinks) {
      const float sink = block.entry.sinks[rows[i].head * call.shape.sinks.head];
      const float shrink = running.raise(sink);
      total = total * shrink + exp(sink - running.origin())[0];
      factor *= shrink;
    }
    call.statistics[2 * rows[i].index] = running.row_max;
    call.statistics[2 * rows[i].index + 1] = total;
    if (has_weights) {
      write_row(state.sums[i], columns, factor / (total * weight_unit(call)), call.output,
                rows.start(call.output, i));
    } else {
      write_zeros(columns, call.output, rows.start(call.output, i));
    }
  }
}

}  // namespace jmo::cpu::JMO_ISA::attention
