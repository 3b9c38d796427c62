// Reads one thread's share of a tile, hands it to an operator, and writes it back.
#pragma once

#include "kernels/lib/elements.h"
#include "kernels/lines/task.h"

namespace jmo {

inline constexpr uint low_bits(int count) { return count < 32 ? (1u << count) - 1 : ~0u; }

// Says where a thread's packs lie in one tile. In the bit sets, bit k * C::width + j stands for
// element j of pack k.
template <typename C>
struct Footprint {
  static_assert(C::depth * C::width <= 32, "a tile's elements must fit one bit set");

  ulong offset[C::depth];
  ulong mask_offset[C::depth];
  ulong first_slot;
  uint inside;    // These elements belong to the line.
  uint visible;   // These elements also come before the row's length, if it has one.
  bool near_end;  // A pack may run past the end of the array.
};

// Returns whether every element that the SIMD group takes from this tile is visible. Every lane
// must call this function.
template <typename C>
inline bool is_interior(Footprint<C> at) {
  return metal::simd_all(at.visible == low_bits(C::depth * C::width));
}

// Returns an interior footprint with its bit sets replaced by constants, so that the compiler can
// drop the test of each element.
template <typename C>
inline Footprint<C> as_interior(Footprint<C> at) {
  at.inside = at.visible = low_bits(C::depth * C::width);
  at.near_end = false;
  return at;
}

template <typename C>
inline uint pack_bits(uint set, int k) {
  return set >> (k * C::width) & low_bits(C::width);
}

template <typename C>
using PackOf = Pack<typename C::Input, C::width>;

template <typename C>
using Packs = Array<PackOf<C>, C::depth>;

template <typename C>
using Weights = Array<float, C::weighted ? C::depth * C::width : 1>;

template <typename C>
struct Element {
  typename C::Input::Value x;
  typename C::Input::Value tangent;
  float weight;
};

template <typename C>
struct Tile {
  Packs<C> input;
  Packs<C> tangent;
  Weights<C> weights;
  ulong first_slot;
  uint live;  // These elements are visible, and the mask keeps them.

  // Returns whether element e is live. With no mask, length or ragged edge, a pack is either all
  // live or all dead, so one test serves all its elements.
  inline bool has(int e) const {
    return live >> (C::masked || C::limited || C::ragged ? e : e / C::width * C::width) & 1;
  }

  inline Element<C> element(int e) const {
    return {C::Input::decode(input.at[e / C::width].get(e % C::width)),
            C::Input::decode(tangent.at[e / C::width].get(e % C::width)),
            weights.at[C::weighted ? e : 0]};
  }
};

// Loads a thread's packs. A pack at the edge of a ragged row is read whole, with elements of the
// neighbouring row. Only the pack at the very end of the array is read element by element.
template <typename C>
inline Packs<C> load_packs(const device uchar* base, constant Params& p, Footprint<C> at) {
  using E = typename C::Input;
  Packs<C> packs = {};
  uint wanted = at.visible;
  if (C::ragged && at.near_end) {
    const ulong end = p.elements / C::width * C::width;
    Pack<E, C::width> stub = {};
#pragma unroll
    for (int j = 0; j < C::width - 1; ++j) {
      if (end + j < p.elements) stub.set(j, load_pack<E, 1>(base, end + j).get(0));
    }
#pragma unroll
    for (int k = 0; k < C::depth; ++k) {
      if (at.offset[k] != end) continue;
      packs.at[k] = stub;
      wanted &= ~(low_bits(C::width) << (k * C::width));
    }
  }
#pragma unroll
  for (int k = 0; k < C::depth; ++k) {
    if (pack_bits<C>(wanted, k)) packs.at[k] = load_pack<E, C::width>(base, at.offset[k]);
  }
  return packs;
}

template <typename C>
inline uint load_live(Memory m, constant Params& p, Footprint<C> at) {
  if (!C::masked || C::weighted) return at.visible;
  // All the wide loads of the mask are issued before any of their results is needed.
  Array<Pack<U8, C::width>, C::depth> flags = {};
  bool wide[C::depth];
#pragma unroll
  for (int k = 0; k < C::depth; ++k) {
    wide[k] = p.mask_step != 0 && at.mask_offset[k] % C::width == 0 &&
              pack_bits<C>(at.visible, k) == low_bits(C::width);
    if (wide[k]) flags.at[k] = load_pack<U8, C::width>(m.mask, at.mask_offset[k]);
  }
  uint live = 0;
#pragma unroll
  for (int k = 0; k < C::depth; ++k) {
    const uint wanted = pack_bits<C>(at.visible, k);
    uint kept = 0;
    if (wide[k]) {
#pragma unroll
      for (int j = 0; j < C::width; ++j) kept |= uint(flags.at[k].get(j) != 0) << j;
    } else if (p.mask_step == 0) {
      if (wanted && m.mask[at.mask_offset[k]]) kept = wanted;
    } else {
#pragma unroll
      for (int j = 0; j < C::width; ++j) {
        const uchar flag = wanted >> j & 1 ? m.mask[at.mask_offset[k] + j] : uchar(0);
        kept |= uint(flag != 0) << j;
      }
    }
    live |= kept << (k * C::width);
  }
  return live;
}

// Loads a mask that holds weights. An element that is not visible gets a weight of zero.
template <typename C>
inline Weights<C> load_weights(Memory m, constant Params& p, Footprint<C> at) {
  constexpr int run = C::width < 4 ? C::width : 4;  // A load takes at most 16 bytes.
  Weights<C> weights = {};
#pragma unroll
  for (int k = 0; k < (C::weighted ? C::depth : 0); ++k) {
    const uint wanted = pack_bits<C>(at.visible, k);
    const int first = k * C::width;
    if (p.mask_step != 0 && at.mask_offset[k] % run == 0 && wanted == low_bits(C::width)) {
#pragma unroll
      for (int j = 0; j < C::width; j += run) {
        const Pack<F32, run> pack = load_pack<F32, run>(m.mask, at.mask_offset[k] + j);
#pragma unroll
        for (int i = 0; i < run; ++i) weights.at[first + j + i] = F32::decode(pack.get(i));
      }
      continue;
    }
    ulong offset = at.mask_offset[k];
#pragma unroll
    for (int j = 0; j < C::width; ++j, offset += p.mask_step) {
      if (!(wanted >> j & 1)) continue;
      weights.at[first + j] = F32::decode(load_pack<F32, 1>(m.mask, offset).get(0));
    }
  }
  return weights;
}

template <typename C>
inline Tile<C> load_tile(Memory m, constant Params& p, Footprint<C> at) {
  Tile<C> tile = {};
  tile.input = load_packs<C>(m.input, p, at);
  if (C::inputs == 2) tile.tangent = load_packs<C>(m.tangent, p, at);
  tile.weights = load_weights<C>(m, p, at);
  tile.first_slot = at.first_slot;
  tile.live = load_live<C>(m, p, at);
  return tile;
}

template <typename C>
inline void store_partial(device uchar* output, ulong offset, PackOf<C> pack, uint inside) {
#pragma unroll
  for (int j = 0; j < C::width; ++j) {
    const Pack<typename C::Input, 1> one = {{pack.get(j)}};
    if (inside >> j & 1) store_pack(output, offset + j, one);
  }
}

// Writes the elements that belong to the line, which are those in `at.inside`.
template <typename C>
inline void store_packs(device uchar* output, Footprint<C> at, Packs<C> packs) {
  uint left = at.inside;
#pragma unroll
  for (int k = 0; k < C::depth; ++k) {
    if (pack_bits<C>(at.inside, k) != low_bits(C::width)) continue;
    store_pack(output, at.offset[k], packs.at[k]);
    left &= ~(low_bits(C::width) << (k * C::width));
  }
  if (!C::ragged || !left) return;
#pragma unroll
  for (int k = 0; k < C::depth; ++k) {
    const uint inside = pack_bits<C>(left, k);
    if (inside) store_partial<C>(output, at.offset[k], packs.at[k], inside);
  }
}

// A run holds a thread's elements of one tile that contribute to one result, in order. A dead
// element holds the operator's neutral value. An element's ordinal is a number that grows with its
// position in the line, and is cheaper to compute than the position.
template <typename Walk, typename V>
struct Run {
  static constant constexpr int size = Walk::run_size;

  Array<V, Walk::run_size> values;
  uint live;
  ulong first_slot;

  inline bool has(int i) const { return live >> i & 1; }
  inline ulong ordinal(uint i) const { return Walk::ordinal(first_slot, i); }
};

template <typename Walk, typename Op>
using States = Array<typename Op::State, Walk::results>;

template <typename Walk, typename Op>
inline States<Walk, Op> identities(Op op) {
  States<Walk, Op> states;
#pragma unroll
  for (int r = 0; r < Walk::results; ++r) states.at[r] = op.identity();
  return states;
}

template <typename Walk, typename Op>
using Results = Array<typename Op::Result, Walk::results>;

template <typename Walk, typename Op, typename C>
inline Run<Walk, typename Op::Value> lift_run(Op op, Tile<C> tile, int r) {
  Run<Walk, typename Op::Value> run;
  run.live = Walk::run_bits(tile.live, r);
  run.first_slot = tile.first_slot;
#pragma unroll
  for (int i = 0; i < Walk::run_size; ++i) {
    const int e = i * Walk::results + r;
    const typename Op::Value value = op.lift(tile.element(e));
    run.values.at[i] = tile.has(e) ? value : op.neutral();
  }
  return run;
}

template <typename Walk, typename Op, typename C>
inline States<Walk, Op> fold_tile(Op op, States<Walk, Op> states, Tile<C> tile) {
#pragma unroll
  for (int r = 0; r < Walk::results; ++r) {
    states.at[r] = op.fold(states.at[r], lift_run<Walk>(op, tile, r));
  }
  return states;
}

}  // namespace jmo
