// Finds each row's live keys in a tile of attention, and applies the scale, the bias and the mask.
#include "csrc/cpu/attention/rows.h"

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
// nullptr, whose type removes its code.
template <class Bias, class Mask>
Floats score_keys(float* products, Range live, float scale, Bias bias, Mask mask) {
  const Floats hidden = splat(kLowest<float>);
  Floats row_max = hidden;
  const auto score = [&](int j, bool at_edge) {
    Floats z = load<float>(products + j);
    if constexpr (std::is_null_pointer_v<Bias>) {
      z *= scale;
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

void QueryRows::describe(const Block& block) {
  const AttentionShape& shape = call_.shape;
  const Entry& entry = block.entry;
  scale_ = entry.scale;
  count_ = 0;
  for (int key_head = 0; key_head < block.key_heads; ++key_head) {
    int query = block.rows.begin / block.group, member = block.rows.begin % block.group;
    for (int rest = length(block.rows); rest > 0; --rest) {
      const uint64_t head = block.head + key_head * block.group + member;
      QueryRow& row = rows_[count_++];
      row.elements = ((entry.index * shape.queries + query) * shape.heads + head) * shape.head_size;
      row.pair = ((entry.index * shape.heads + head) * shape.queries + query) * 2;
      row.bias = entry.bias + head * shape.bias.head + query * shape.bias.query;
      row.mask = entry.mask + head * shape.mask.head + query * shape.mask.query;
      row.keys = keys_seen(entry, {query, query + 1});
      if (++member == block.group) member = 0, ++query;
    }
  }
}

Range QueryRows::enter(Range tile) {
  first_key_ = tile.begin;
  for (int i = 0; i < count_; ++i) {
    QueryRow& row = rows_[i];
    row.live = within(tile, row.keys);
    row.has_holes = false;
    if (!call_.mask.data || is_empty(row.live)) continue;

    const uint8_t* mask = mask_of(row);
    const QueryRow& last = rows_[larger(i - 1, 0)];
    if (!call_.shape.mask.key) {
      if (!*mask) row.live = {};
    } else if (i > 0 && last.mask == row.mask && last.keys.begin == row.keys.begin &&
               last.keys.end == row.keys.end) {
      row.live = last.live;
      row.has_holes = last.has_holes;
    } else {
      row.live = trim(mask, row.live);
      row.has_holes =
          !is_empty(row.live) && std::memchr(mask + row.live.begin, 0, length(row.live));
    }
  }
  return live(all());
}

Range QueryRows::live(Range rows) const {
  Range keys = {};
  for (int i = rows.begin; i < rows.end; ++i) keys = hull(keys, rows_[i].live);
  return keys;
}

bool QueryRows::is_live(const QueryRow& row, int key) const {
  return key >= row.live.begin && key < row.live.end && (!row.has_holes || mask_of(row)[key]);
}

Floats QueryRows::score(const QueryRow& row, float* products) const {
  const Range live = row.live, vectors = whole_vectors(live);
  const auto score_with = [&](auto bias) {
    if (!row.has_holes) return score_keys(products, live, scale_, bias, nullptr);
    const uint8_t* mask = mask_of(row);
    uint8_t copy[kTileKeys];
    if (row.mask + first_key_ + vectors.end > call_.mask.count) {
      std::memset(copy, 0, sizeof copy);
      mask = static_cast<const uint8_t*>(std::memcpy(copy, mask, live.end));
    }
    return score_keys(products, live, scale_, bias, mask);
  };
  const Elements& bias = call_.bias;
  if (!bias.data) return score_with(nullptr);

  float copy[kTileKeys];
  const float* floats = copy;
  const uint64_t first = row.bias + first_key_;
  if (!call_.shape.bias.key) {
    read_row(bias, row.bias, 1, copy);
    const Floats same = splat(copy[0]);
    for (int j = vectors.begin; j < vectors.end; j += kWidth) store(copy + j, same);
  } else if (bias.dtype != DType::kF32 || first + vectors.end > bias.count) {
    read_row(bias, first + vectors.begin, live.end - vectors.begin, copy + vectors.begin);
  } else {
    floats = static_cast<const float*>(bias.data) + first;
  }
  return score_with(floats);
}

KeyTile::KeyTile(const Attention& call, Arena& arena)
    : call_(call),
      buffer_(call.few_rows
                  ? arena.matrix(tile_keys(call), call.shape.head_size)
                  : arena.matrix(round_up(call.shape.head_size, kWidth), tile_keys(call))),
      keys_(buffer_) {}

void KeyTile::read(const HeadRows& from, Range keys) {
  if (call_.few_rows) {
    keys_ = view_rows(from, keys, buffer_);
  } else {
    read_transposed(from, keys, buffer_);
  }
}

void KeyTile::multiply(Matrix out, Matrix left, int rows, Range keys, Lookahead* ahead) const {
  const int depth = call_.shape.head_size;
  if (call_.few_rows) return dot_rows(out, left, rows, keys_, keys, depth, ahead);
  keys = whole_vectors(keys);
  assign(out.from(0, keys.begin),
         {untransposed(left), keys_.from(0, keys.begin), rows, depth, length(keys), ahead});
}

}  // namespace jmo::cpu::JMO_ISA::attention
