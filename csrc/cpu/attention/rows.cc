// Finds each row's live keys in a tile of attention, and applies the scale, the bias, the masks and
// the score function.
#include "csrc/cpu/attention/rows.h"

#include "csrc/cpu/attention/passes.h"
#include "csrc/cpu/simd/elements.h"
#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA::attention {
namespace {

// Drops from both ends of a range the keys that a mask hides.
Range trim(const uint8_t* mask, Range keys) {
  auto [begin, end] = keys;
  while (end - begin >= 8 && !read<uint64_t>(mask + begin)) begin += 8;
  while (begin < end && !mask[begin]) ++begin;
  while (end - begin >= 8 && !read<uint64_t>(mask + end - 8)) end -= 8;
  while (begin < end && !mask[end - 1]) --end;
  return {begin, end};
}

// Each of `bias` and `mask` is either a pointer that can be read in whole vectors, or the literal
// nullptr, whose type removes its code. If the scores are finished, the bias only hides keys.
template <bool kFinished, class Bias, class Mask>
Floats score_keys(float* products, Range live, float scale, Bias bias, Mask mask) {
  const Floats hidden = splat(kLowest<float>);
  Floats row_max = hidden;
  const auto score = [&](int j, bool at_edge) {
    Floats z = load<float>(products + j);
    if constexpr (std::is_null_pointer_v<Bias>) {
      if (!kFinished) z *= scale;
    } else if constexpr (kFinished) {
      z = select(load<float>(bias + j) == hidden, hidden, z);
    } else {
      z = multiply_add(z, splat(scale), load<float>(bias + j));
    }
    if constexpr (!std::is_null_pointer_v<Mask>) {
      z = select(load<int32_t>(mask + j) == 0, hidden, z);
    }
    if (at_edge) {
      const Ints<float> key = iota<float>() + j;
      z = select((key >= live.begin) & (key < live.end), z, hidden);
    }
    store(products + j, z);
    row_max = larger(row_max, z);
  };
  int j = whole_vectors(live).begin;
  if (j < live.begin) score(j, true), j += kWidth;
#pragma GCC unroll 2
  for (; j + kWidth <= live.end; j += kWidth) score(j, false);
  if (j < live.end) score(j, true);
  return row_max;
}

}  // namespace

QueryRows::QueryRows(const Attention& call, Arena& arena)
    : call_(call),
      rows_(arena.take<QueryRow>(call.most_rows)),
      score_function_(call, call.score_function, arena),
      mask_function_(call, call.mask_function, arena),
      words_(arena.take<uint32_t>(has_functions() ? call.most_rows * query_words(call) : 0)),
      masks_(arena.take<uint8_t>(mask_function_ ? call.most_rows * kTileKeys : 0)),
      mask_words_(arena.matrix(mask_function_ ? kBandRows : 0, kTileKeys)) {}

void QueryRows::describe(const Block& block) {
  const AttentionShape& shape = call_.shape;
  const Entry& entry = block.entry;
  const bool is_masked = call_.mask.data || mask_function_;
  entry_ = &block.entry;
  int count = 0;
  for (int key_head = 0; key_head < block.key_heads; ++key_head) {
    int query = block.rows.begin / block.group, member = block.rows.begin % block.group;
    for (int rest = length(block.rows); rest > 0; --rest) {
      const int head = block.head + key_head * block.group + member;
      QueryRow& row = rows_[count++];
      row.vector = (entry.index * shape.queries + query) * shape.heads + head;
      row.index = (entry.index * shape.heads + head) * shape.queries + query;
      row.bias = entry.bias + head * shape.bias.head + query * shape.bias.query;
      row.mask = entry.mask + head * shape.mask.head + query * shape.mask.query;
      row.head = head, row.query = query;
      row.keys = keys_seen(entry, {query, query + 1});
      row.is_masked = is_masked;
      if (++member == block.group) member = 0, ++query;
    }
  }
  count_ = count;
  for (int i = 0; has_functions() && i < count_; ++i) describe_for_functions(i);
}

void QueryRows::describe_for_functions(int i) {
  QueryRow& row = rows_[i];
  const auto [floats, all] = call_.query_fields;
  const auto copy = [&](const uint32_t* from, const Strides& strides, int count, uint32_t* to) {
    for (int k = 0; k < count; ++k)
      to[k] = from[row.head * strides.head + row.query * strides.query + k];
  };
  const FieldStrides& strides = call_.shape.query_fields;
  uint32_t* const words = words_ + i * query_words(call_);
  copy(entry_->query_fields.floats, strides.floats, floats, words);
  copy(entry_->query_fields.ints, strides.ints, all - floats, words + floats);
  for (int k = 0; k < kPositionWords; ++k) words[all + k] = position_word(row.query, k);
  if (!call_.spans) return;
  const uint64_t shared = entry_->index * call_.shape.queries + row.query;
  const Span span = call_.spans[call_.span_heads > 1 ? row.index : shared];
  row.keys = span.keys, row.is_masked = span.has_holes;
}

// If the tables differ between the heads, only rows of the same head can run together.
void QueryRows::run(TileFunction& function, Range band, Range keys, FunctionRows rows) {
  const FieldStrides& tables = call_.shape.tables;
  const bool is_by_head = tables.floats.head || tables.ints.head;
  for (int i = band.begin; i < band.end; i += rows.count) {
    rows.words = words_ + i * query_words(call_), rows.head = rows_[i].head;
    rows.count = is_by_head ? 1 : length(band);
    while (i + rows.count < band.end && rows_[i + rows.count].head == rows.head) ++rows.count;
    function.run(*entry_, first_key_, keys, rows);
    rows.scores = rows.scores.from(rows.count), rows.results = rows.results.from(rows.count);
  }
}

Range QueryRows::enter(Range tile) {
  first_key_ = tile.begin;
  for (int i = 0; i < count_; ++i)
    rows_[i].live = within(tile, rows_[i].keys), rows_[i].has_holes = false;
  for (int band = 0; mask_function_ && band * kBandRows < count_; ++band) {
    apply_mask_function(piece(all(), kBandRows, band));
  }
  for (int i = 0; (call_.mask.data || mask_function_) && i < count_; ++i) apply_mask(i);
  return live(all());
}

void QueryRows::apply_mask_function(Range band) {
  Range keys = {};
  for (int i = band.begin; i < band.end; ++i) {
    if (rows_[i].is_masked) keys = hull(keys, rows_[i].live);
  }
  if (is_empty(keys)) return;
  run(mask_function_, band, keys, {nullptr, 0, 0, mask_words_, 1, mask_words_});
  for (int i = band.begin; i < band.end; ++i) {
    if (!rows_[i].is_masked || is_empty(rows_[i].live)) continue;
    const float* __restrict words = mask_words_[i - band.begin];
    uint8_t* __restrict mask = masks_ + i * kTileKeys;
    for (int j = 0; j < kTileKeys; ++j) mask[j] = read<int32_t>(words + j) < 0;
    if (!call_.mask.data) continue;
    const uint8_t* __restrict given = given_mask_of(rows_[i]);
    const auto [begin, end] = rows_[i].live;
    if (call_.shape.mask.key) {
      for (int j = begin; j < end; ++j) mask[j] &= given[j] != 0;
    } else if (!*given) {
      rows_[i].live = {};
    }
  }
}

void QueryRows::apply_mask(int i) {
  QueryRow& row = rows_[i];
  if (!row.is_masked || is_empty(row.live)) return;
  const uint8_t* mask = mask_of(row);
  const QueryRow& last = rows_[larger(i - 1, 0)];
  if (!mask_function_ && !call_.shape.mask.key) {
    if (!*mask) row.live = {};
  } else if (i > 0 && mask_of(last) == mask && last.keys.begin == row.keys.begin &&
             last.keys.end == row.keys.end) {
    row.live = last.live;
    row.has_holes = last.has_holes;
  } else {
    row.live = trim(mask, row.live);
    row.has_holes = !is_empty(row.live) && std::memchr(mask + row.live.begin, 0, length(row.live));
  }
}

Range QueryRows::live(Range rows) const {
  Range keys = {};
  for (int i = rows.begin; i < rows.end; ++i) keys = hull(keys, rows_[i].live);
  return keys;
}

bool QueryRows::is_live(const QueryRow& row, int key) const {
  return key >= row.live.begin && key < row.live.end && (!row.has_holes || mask_of(row)[key]);
}

// Returns the row's biases in the current tile, which can be read in the vectors of its live keys.
const float* QueryRows::biases_of(const QueryRow& row, float* spare) const {
  const Elements& bias = call_.bias;
  const Range vectors = whole_vectors(row.live);
  const uint64_t first = row.bias + first_key_;
  if (!call_.shape.bias.key) {
    read_row(bias, row.bias, 1, spare);
    const Floats same = splat(spare[0]);
    for (int j = vectors.begin; j < vectors.end; j += kWidth) store(spare + j, same);
  } else if (bias.dtype != DType::kF32 || first + vectors.end > bias.count) {
    read_row(bias, first + vectors.begin, row.live.end - vectors.begin, spare + vectors.begin);
  } else {
    return static_cast<const float*>(bias.data) + first;
  }
  return spare;
}

void QueryRows::apply_function(Range band, Matrix products, Matrix results) {
  for (int i = band.begin; call_.bias.data && i < band.end; ++i) {
    if (is_empty(rows_[i].live)) continue;
    float spare[kTileKeys];
    score_keys<false>(products[i - band.begin], rows_[i].live, entry_->scale,
                      biases_of(rows_[i], spare), nullptr);
  }
  run(score_function_, band, live(band),
      {nullptr, 0, 0, products, call_.bias.data ? 1 : entry_->scale, results});
}

Floats QueryRows::score(const QueryRow& row, float* products) const {
  const Range live = row.live;
  const auto score_with = [&](auto bias, auto mask) {
    return score_function_ ? score_keys<true>(products, live, 1, bias, mask)
                           : score_keys<false>(products, live, entry_->scale, bias, mask);
  };
  const auto mask_and_score = [&](auto bias) {
    if (!row.has_holes) return score_with(bias, nullptr);
    const uint8_t* mask = mask_of(row);
    uint8_t copy[kTileKeys];
    if (!mask_function_ && row.mask + first_key_ + whole_vectors(live).end > call_.mask.count) {
      std::memset(copy, 0, sizeof copy);
      mask = static_cast<const uint8_t*>(std::memcpy(copy, mask, live.end));
    }
    return score_with(bias, mask);
  };
  float spare[kTileKeys];
  return call_.bias.data ? mask_and_score(biases_of(row, spare)) : mask_and_score(nullptr);
}

Draws QueryRows::draws(const QueryRow& row, float factor) const {
  const uint32_t* start = entry_->dropout_starts + row.head * call_.shape.dropout_starts.head;
  const uint64_t first = uint64_t{start[1]} << 32 | start[0];
  return {call_, *entry_, first + uint64_t(row.query) * call_.shape.keys + first_key_, row.live,
          factor};
}

void find_spans(const Attention& call, const Block& block, Span* spans, void* scratch) {
  Arena arena(scratch);
  QueryRows rows(call, arena);
  rows.describe(block);
  const int count = rows.all().end;
  for (int i = 0; i < count; ++i) spans[i] = {};
  const Range seen = keys_seen(block);
  for (int first = seen.begin; first < seen.end; first += kTileKeys) {
    if (is_empty(rows.enter({first, first + kTileKeys}))) continue;
    for (int i = 0; i < count; ++i) {
      const Range live = {first + rows[i].live.begin, first + rows[i].live.end};
      if (is_empty(live)) continue;
      Span& span = spans[i];
      span.has_holes |= rows[i].has_holes || (!is_empty(span.keys) && span.keys.end != live.begin);
      span.keys = hull(span.keys, live);
    }
  }
}

KeyTile::KeyTile(const Attention& call, int depth, Arena& arena)
    : call_(call),
      depth_(depth),
      buffer_(call.few_rows ? arena.matrix(tile_keys(call), depth)
                            : arena.matrix(round_up(depth, kWidth), tile_keys(call))),
      keys_(buffer_) {}

void KeyTile::read(const HeadRows& from, Range keys) {
  if (call_.few_rows) {
    keys_ = view_rows(from, keys, buffer_);
  } else {
    read_transposed(from, keys, buffer_);
  }
}

void KeyTile::multiply(Matrix out, Matrix left, int rows, Range keys, Lookahead* ahead) const {
  if (call_.few_rows) return dot_rows(out, left, rows, keys_, keys, depth_, ahead);
  keys = whole_vectors(keys);
  assign(out.from(0, keys.begin),
         {untransposed(left), keys_.from(0, keys.begin), rows, depth_, length(keys), ahead});
}

}  // namespace jmo::cpu::JMO_ISA::attention
