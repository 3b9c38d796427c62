// Finds what a threadgroup works on in attention: its place in the launch, the operands of its
// batch entry, and the pairs of a query and a key that are live.
#pragma once

#include "kernels/attention/params.h"
#include "kernels/lib/collectives.h"

namespace jmo {

struct Fields {
  const device uint* floats;
  const device uint* ints;
};

// The operands that both the forward and the backward pass take.
struct Inputs {
  const device uchar* query;
  const device uchar* key;
  const device uchar* value;
  const device float* scale;
  const device uchar* bias;
  const device uchar* mask;
  const device int* query_lengths;
  const device int* key_lengths;
  const device int* offsets;
  const device float* sinks;
  const device uint* dropout;
  const device uint* dropout_starts;
  Fields query_fields;
  Fields key_fields;
  Fields tables;
  device uchar* workspace;
};

struct Worker {
  threadgroup uchar* shared;
  ulong group;
  uint simdgroup;
  uint lane;

  // The shuffle changes no value. It tells the compiler that branches on `simdgroup` do not diverge
  // within a SIMD group.
  static inline Worker of(threadgroup uchar* shared, ulong group, uint simdgroup, uint lane) {
    return {shared, group, metal::simd_shuffle(simdgroup, ushort(0)), lane};
  }

  inline int number() const { return int(simdgroup * 32 + lane); }
};

inline void synchronize() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

// A half-open range, which is empty unless first < end.
struct Range {
  int first;
  int end;

  inline bool is_empty() const { return first >= end; }
  inline bool has(int i) const { return first <= i && i < end; }
  inline bool covers(Range other) const { return first <= other.first && other.end <= end; }
  inline Range within(Range other) const {
    return {larger(first, other.first), smaller(end, other.end)};
  }
};

// The band is the set of pairs that the lengths and the window leave live. Query i sees the keys
// from i + low to i + high, inclusive.
struct Band {
  int low;
  int high;
  Range queries;  // These queries see at least one key.
  Range keys;     // At least one query sees each of these keys.

  inline Range keys_of(Range some) const {
    some = some.within(queries);
    return some.is_empty() ? Range{} : keys.within({some.first + low, some.end + high});
  }

  inline Range keys_of(int query) const {
    return queries.has(query) ? keys.within({query + low, query + high + 1}) : Range{};
  }

  // Returns the same band, with the keys counted from `key`.
  inline Band from(int key) const {
    return {low - key, high - key, queries, {keys.first - key, keys.end - key}};
  }

  inline Range queries_of(Range some) const {
    some = some.within(keys);
    return some.is_empty() ? Range{} : queries.within({some.first - high, some.end - low});
  }

  inline bool has_every_pair(Range some_queries, Range some_keys) const {
    const Range common = {some_queries.end - 1 + low, some_queries.first + high + 1};
    return queries.covers(some_queries) && keys.within(common).covers(some_keys);
  }
};

// Returns the offset at which a batch entry starts in an operand that may be broadcast.
inline ulong start_in(constant AttentionShape& shape, ulong entry, constant Strides& strides) {
  ulong start = 0, stride = strides.entry;
  int axis = 0;
#pragma unroll 1
  for (; axis + 1 < shape.batch_rank; entry /= shape.batch_sizes[axis++]) {
    if ((strides.batch_axes >> axis & 1) == 0) continue;
    start += entry % shape.batch_sizes[axis] * stride;
    stride *= shape.batch_sizes[axis];
  }
  return start + (strides.batch_axes >> axis & 1) * entry * stride;
}

inline int read_or(int otherwise, const device int* values, constant AttentionShape& shape,
                   ulong entry, constant Strides& strides) {
  return strides.entry != 0 ? values[start_in(shape, entry, strides)] : otherwise;
}

// Returns the band of a batch entry. The lengths and the offset may have any value, so they are
// clamped.
inline Band band_of(Inputs inputs, constant AttentionParams& params, ulong entry) {
  constant AttentionShape& shape = params.shape;
  const int queries = shape.queries, keys = shape.keys;
  const int query_length =
      read_or(queries, inputs.query_lengths, shape, entry, shape.query_lengths);
  const int key_length =
      up_to(read_or(keys, inputs.key_lengths, shape, entry, shape.key_lengths), keys);
  const long offset = read_or(0, inputs.offsets, shape, entry, shape.offsets);

  Band band = {};
  band.low = int(smaller(larger(offset - shape.left, long(-queries)), long(keys)));
  band.high = int(smaller(larger(offset + shape.right, long(-queries)), long(keys)));
  if (band.low > band.high || key_length == 0) return band;
  band.queries = Range{-band.high, key_length - band.low}.within({0, up_to(query_length, queries)});
  band.keys = {0, key_length};
  band.keys = band.keys_of(band.queries);
  return band;
}

// Identifies a threadgroup's work. Within a cohort of units (see params.h), the first tiles of all
// the units start before any second tile.
struct Place {
  ulong unit;
  int tile;
  int part;
};

inline Place place_of(ulong group, constant AttentionParams& params, bool split) {
  const ulong parts = split ? ulong(params.parts) : 1;
  const ulong tile = group / parts, cohort_tiles = params.cohort * ulong(params.tiles);
  const ulong first_unit = tile / cohort_tiles * params.cohort, rest = tile % cohort_tiles;
  const ulong units = smaller(ulong(params.cohort), params.units - first_unit);
  return {first_unit + rest % units, int(rest / units), int(group % parts)};
}

// The dtype in which a kernel writes a result of the dtype E. The parts of a split stay in f32.
template <typename C, typename E>
using Saved = typename Choose<C::split, F32, E>::Type;

// Returns the place of one part's sums in the workspace.
inline device uchar* partials(Inputs inputs, constant AttentionParams& params, int part) {
  return inputs.workspace + params.partials + 4 * params.part_size * ulong(part);
}

}  // namespace jmo
