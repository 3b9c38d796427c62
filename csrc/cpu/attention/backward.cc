// The backward pass of attention on the CPU. Two matrix products recompute a tile's weights and the
// gradient of its scores. Three more turn those into the gradients of the queries, the keys and the
// values.
#include "csrc/cpu/attention/passes.h"
#include "csrc/cpu/attention/rows.h"
#include "csrc/cpu/simd/elements.h"
#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA::attention {
namespace {

constexpr int kBands = kGradientRows / kBandRows;
constexpr int kStripKeys = 32;  // A strip of this many keys skips the bands that do not see it.

struct Buffers {
  Buffers(const Attention& call, Arena& arena)
      : rows(call, arena),
        key_tile(call, call.shape.head_size, arena),
        value_tile(call, call.shape.value_size, arena) {
    const int head_size = call.shape.head_size, value_size = call.shape.value_size,
              tile = tile_keys(call);
    queries = arena.matrix(call.most_rows, larger(head_size, value_size));
    cotangents = arena.matrix(call.most_rows, value_size);
    weights = arena.matrix(call.most_rows, tile);
    score_gradients = arena.matrix(call.most_rows, tile);
    keys = arena.matrix(tile, head_size);
    modified =
        arena.matrix(call.score_function.code ? kBandRows : 0, call.shape.query_sums * kTileKeys);
  }

  QueryRows rows;
  KeyTile key_tile, value_tile;
  Matrix queries, cotangents;
  Matrix weights, score_gradients;  // These hold the softmax, and the gradient of the scores.
  Matrix keys;
  Matrix modified;  // This holds the score function's results for one band.
};

class Backward : Buffers {
 public:
  Backward(const AttentionGradient& call, const Block& block, Arena arena)
      : Buffers(call, arena), call_(call), block_(block), columns_(call.shape.head_size) {}

  void start_queries() {
    describe(block_);
    for (int i = 0; i < rows.all().end; ++i) {
      rows.prefetch_ahead(call_.output, i);
      rows.prefetch_ahead(call_.cotangent, i);
      float& mean_product = sums_of(rows[i])[0] = 0;
      if (!is_empty(rows[i].keys)) {
        rows.load_row(call_.output, i, queries[0]);
        rows.load_row(call_.cotangent, i, cotangents[0]);
        mean_product = dot(queries[0], cotangents[0], call_.shape.value_size);
      }
      // With a sink, even a query that sees no key has a residual to differentiate.
      if (call_.residual_cotangent && total_of(rows[i]) != 0)
        mean_product -= call_.residual_cotangent[rows[i].index];
    }
  }

  void add_terms(Range tile, const GradientSums& sums) {
    const Range shown = within(tile, keys_seen(block_));
    if (is_empty(shown)) return;
    const size_t pitch = call_.pitch;
    bool has_keys = false;
    Block block = block_;
    for (int i = pieces(length(block_.rows), kGradientRows); i-- > 0;) {
      block.rows = piece(block_.rows, kGradientRows, i);
      const Range live = enter(block, tile);
      if (is_empty(live)) continue;
      if (!has_keys) {
        key_tile.read(rows_of(call_.key, tile), shown);
        read_rows(rows_of(call_.key, tile), shown, keys);
        value_tile.read(rows_of(call_.value, tile), shown);
        has_keys = true;
      }
      add_block(live, Matrix{sums.query, pitch}.from(i * kGradientRows), {sums.key, pitch},
                {sums.value, pitch});
    }
  }

  // The sums have not been multiplied by the scale. So a row's dot product with its query is that
  // query's term of the scale's gradient.
  void write_queries(Matrix sums) {
    describe(block_);
    for (int i = 0; i < rows.all().end; ++i) {
      rows.prefetch_ahead(call_.query, i);
      rows.prefetch_ahead(call_.query_gradient, i);
      float* const own = sums_of(rows[i]);
      const uint64_t at = rows.start(call_.query_gradient, i);
      for (int k = 2; k < call_.shape.query_sums; ++k)
        own[k] = sums[i][first_field_sum(call_.shape) + k - 2];
      if (is_empty(rows[i].keys)) {
        own[1] = 0;
        write_zeros(columns_, call_.query_gradient, at);
        continue;
      }
      rows.load_row(call_.query, i, queries[0]);
      own[1] = dot(queries[0], sums[i], columns_);
      write_row(sums[i], columns_, block_.entry.scale, call_.query_gradient, at);
    }
  }

  void add_score_gradient(Range tile, Matrix sums) {
    const Range live = enter(block_, tile);
    if (is_empty(live)) return;
    key_tile.read(rows_of(call_.key, tile), live);
    value_tile.read(rows_of(call_.value, tile), live);
    for (int band = 0; band * kBandRows < rows.all().end; ++band) {
      recompute(piece(rows.all(), kBandRows, band), live, {});
    }
    for (int i = 0; i < rows.all().end; ++i) {
      float* __restrict target = sums[i];
      const float* __restrict terms = score_gradients[i];
      const auto [begin, end] = rows[i].live;
      for (int j = begin; j < end; ++j) target[j] += terms[j];
    }
  }

 private:
  float total_of(const QueryRow& row) const { return call_.statistics[2 * row.index + 1]; }
  float* sums_of(const QueryRow& row) const {
    return call_.query_sums + row.index * call_.shape.query_sums;
  }

  HeadRows rows_of(const Elements& array, Range tile) const {
    return head_rows(call_, array, block_.entry, block_.head, tile.begin);
  }

  // Takes a block's rows. A row whose total is zero has no live key, so its keys are emptied.
  void describe(const Block& block) {
    rows.describe(block);
    for (int i = 0; i < rows.all().end; ++i) {
      if (total_of(rows[i]) == 0) rows[i].keys = {};
    }
  }

  // Reads a block's rows, if any of them has a live key in the tile. Returns the smallest range
  // that holds those keys.
  Range enter(const Block& block, Range tile) {
    if (is_empty(overlap(tile, keys_seen(block)))) return {};
    describe(block);
    const Range live = rows.enter(tile);
    if (is_empty(live)) return {};
    for (int i = 0; i < rows.all().end; ++i) {
      rows.prefetch_ahead(call_.query, i);
      rows.prefetch_ahead(call_.cotangent, i);
      if (is_empty(rows[i].live)) {
        // A row with no live key may hold anything, even NaN.
        queries.from(i).clear(1);
        cotangents.from(i).clear(1);
      } else {
        rows.load_row(call_.query, i, queries[i]);
        rows.load_row(call_.cotangent, i, cotangents[i]);
      }
    }
    return live;
  }

  void add_block(Range live, Matrix query_sums, Matrix key_sums, Matrix value_sums) {
    const int bands = pieces(rows.all().end, kBandRows);
    Range seen[kBands];
    for (int i = 0; i < bands; ++i) {
      const Range band = piece(rows.all(), kBandRows, i);
      const Range own = seen[i] =
          recompute(band, live, query_sums.from(0, first_field_sum(call_.shape)));
      if (is_empty(own)) continue;
      add(query_sums.from(band.begin), {untransposed(score_gradients.from(band.begin, own.begin)),
                                        keys.from(own.begin), length(band), length(own), columns_});
    }
    const auto rows_seeing_strip = [&](int key) {
      Range rows_seeing = {};
      for (int i = 0; i < bands; ++i) {
        if (is_empty(overlap(seen[i], {key, key + kStripKeys}))) continue;
        rows_seeing = hull(rows_seeing, piece(rows.all(), kBandRows, i));
      }
      return rows_seeing;
    };
    // Adjacent strips of keys that the same rows see are joined into one product.
    for (int begin = live.begin, end; begin < live.end; begin = end) {
      const Range rows_seeing = rows_seeing_strip(begin);
      for (end = begin + kStripKeys; end < live.end; end += kStripKeys) {
        const Range next = rows_seeing_strip(end);
        if (next.begin != rows_seeing.begin || next.end != rows_seeing.end) break;
      }
      if (is_empty(rows_seeing)) continue;
      const auto add_to = [&](Matrix sums, Matrix left, Matrix right, int columns) {
        add(sums.from(begin),
            {transposed(left.from(rows_seeing.begin, begin)), right.from(rows_seeing.begin),
             smaller(end, live.end) - begin, length(rows_seeing), columns});
      };
      add_to(value_sums, weights, cotangents, call_.shape.value_size);
      add_to(key_sums, score_gradients, queries, columns_);
    }
  }

  // Fills in a band's weights and score gradients for the keys in `wanted`, and adds to the field
  // sums unless they are null. Returns the range of the band's own live keys.
  Range recompute(Range band, Range wanted, Matrix field_sums) {
    const Range live = rows.live(band);
    const bool is_modified = call_.score_function.code;
    if (!is_empty(live)) {
      key_tile.multiply(weights.from(band.begin), queries.from(band.begin), length(band), live);
      value_tile.multiply(score_gradients.from(band.begin), cotangents.from(band.begin),
                          length(band), live);
      if (is_modified) rows.apply_function(band, weights.from(band.begin), modified);
    }
    for (int i = band.begin; i < band.end; ++i) {
      const QueryRow& row = rows[i];
      float *const p = weights[i], *const dz = score_gradients[i];
      clear_around(p, row.live, wanted);
      clear_around(dz, row.live, wanted);
      if (is_empty(row.live)) continue;
      float* const scores = is_modified ? modified[i - band.begin] : p;
      rows.score(row, scores);
      if (call_.dropout_bits) {
        const Draws draws = rows.draws(row, dropout_factor(block_.entry));
        draws.apply(dz);
        differentiate_softmax(row, scores, p, dz);
        draws.apply(p);
      } else {
        differentiate_softmax(row, scores, p, dz);
      }
      if (is_modified)
        differentiate_function(row.live, scores, dz, field_sums.data ? field_sums[i] : nullptr);
    }
    return live;
  }

  // Sets `p` to a row's weights, and turns `dz` from their gradient into that of the scores.
  void differentiate_softmax(const QueryRow& row, const float* scores, float* p, float* dz) const {
    const float row_max = call_.statistics[2 * row.index], share = 1 / total_of(row);
    const float mean_product = sums_of(row)[0];
    const auto [begin, end] = whole_vectors(row.live);
#pragma GCC unroll 2
    for (int j = begin; j < end; j += kWidth) {
      const Floats weight = exp(load<float>(scores + j) - row_max) * share;
      store(p + j, weight);
      store(dz + j, weight * (load<float>(dz + j) - mean_product));
    }
    if (__builtin_isfinite(row_max * 0 + share + mean_product)) return;
    for (int j = begin; j < end; ++j) {
      // This row's NaN must not reach the keys that it cannot see.
      if (!rows.is_live(row, j)) p[j] = dz[j] = 0;
    }
  }

  // Takes the gradient back through the score function, whose derivatives follow its scores. For a
  // hidden pair they may be anything.
  void differentiate_function(Range live, const float* scores, float* dz, float* field_sums) const {
    const auto term = [&](int result, int j) {
      const Floats product = load<float>(dz + j) * load<float>(scores + result * kTileKeys + j);
      return zero_where(load<float>(scores + j) == kLowest<float>, product);
    };
    const Range vectors = whole_vectors(live);
    for (int result = 2; field_sums && result < call_.shape.query_sums; ++result) {
      Floats sum{};
      for (int j = vectors.begin; j < vectors.end; j += kWidth) sum += term(result, j);
      field_sums[result - 2] += across_lanes(sum, kPlus)[0];
    }
    for (int j = vectors.begin; j < vectors.end; j += kWidth) store(dz + j, term(1, j));
  }

  const AttentionGradient& call_;
  const Block& block_;
  const int columns_;
};

}  // namespace

size_t gradient_scratch_bytes(const Attention& call) { return Arena::measure<Buffers>(call); }

void start_queries(const AttentionGradient& call, const Block& block, void* scratch) {
  Backward(call, block, Arena(scratch)).start_queries();
}

void add_terms(const AttentionGradient& call, const Block& block, Range keys,
               const GradientSums& sums, void* scratch) {
  Backward(call, block, Arena(scratch)).add_terms(keys, sums);
}

void write_queries(const AttentionGradient& call, const Block& block, float* sums, void* scratch) {
  Backward(call, block, Arena(scratch)).write_queries({sums, call.pitch});
}

void write_keys(const AttentionGradient& call, const Block& block, Range keys,
                const GradientSums& sums) {
  const HeadRows key = head_rows(call, call.key_gradient, block.entry, block.head, keys.begin);
  const HeadRows value = head_rows(call, call.value_gradient, block.entry, block.head, keys.begin);
  const Range shown = within(keys, keys_seen(block.entry, {0, call.shape.queries}));
  for (int j = 0; j < length(keys); ++j) {
    const auto write = [&](const HeadRows& to, const float* rows, float factor) {
      const uint64_t at = to.first + j * to.stride;
      prefetch_row(to.array, at + kRowsAhead * to.stride, to.columns);
      write_row(rows + j * call.pitch, to.columns, factor, to.array, at);
    };
    write(key, sums.key, j >= shown.begin && j < shown.end ? block.entry.scale : 0);
    write(value, sums.value, 1);
  }
}

void add_score_gradient(const AttentionGradient& call, const Block& block, Range keys, float* sums,
                        size_t pitch, void* scratch) {
  Backward(call, block, Arena(scratch)).add_score_gradient(keys, {sums, pitch});
}

}  // namespace jmo::cpu::JMO_ISA::attention
