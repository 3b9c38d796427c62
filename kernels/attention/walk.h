// The order in which tiles pass a threadgroup, and the pipeline that fetches them.
#pragma once

#include "kernels/attention/chunk.h"
#include "kernels/attention/summary.h"
#include "kernels/attention/tiles.h"

namespace jmo {

struct Step {
  int head;
  int first;  // The passing tile starts at this position.
  uint mask_effect;
  int number;  // The part has taken or skipped this many steps before this one.
};

// Normally the keys pass the queries of C::group heads at once. If `Transposed` is set, the queries
// of each of those heads pass the keys in turn. The parts of a split take tiles in rotation, so
// their work stays even whichever tiles are skipped.
template <typename C, bool Transposed>
struct Walk {
  Summary<C> summary;
  int first_head;
  Range own;  // These are the live positions of the own tile.
  Range passing;
  int part;
  int parts;
  Chunk<C> chunk;
  uint lane;

  inline bool is_over(Step step) const {
    if (chunk.ends_before(ulong(step.number))) return true;
    return Transposed ? step.head == first_head + C::group : step.first >= passing.end;
  }

  inline Step start() const {
    if (passing.is_empty()) return {first_head + C::group, passing.end};
    // Starting at a multiple of 8 keys keeps the packs of a staged bias aligned.
    constexpr int unit = C::stages_bias && !Transposed ? 8 : 1;
    const int first = passing.first / unit * unit;
    if (!C::chunked) return from({first_head, first + part * C::columns});
    // A later chunk may start many heads in, or even after the last head.
    const int number = int(chunk.first), tile = part + number * parts;
    const int heads = Transposed ? smaller(tile / tiles(), int(C::group)) : 0;
    return from({first_head + heads, first + (tile - heads * tiles()) * C::columns, 0, number});
  }

  inline Step after(Step step) const {
    return from({step.head, step.first + parts * C::columns, 0, step.number + 1});
  }

  // Returns the number of tiles that pass for each head.
  inline int tiles() const { return (passing.end - passing.first + C::columns - 1) / C::columns; }

  inline uint effect(int head, int first) const {
    const Range tile = passing.within({first, first + C::columns});
    return Transposed ? summary.effect({head, head + 1}, tile, own)
                      : summary.effect({head, head + C::group}, own, tile);
  }

  // Returns the first step, from this one on, in which the mask keeps some pair.
  inline Step from(Step step) const {
    const int span = tiles() * C::columns;
    while (!is_over(step)) {
      if (Transposed && step.first >= passing.end) {
        step = {step.head + 1, step.first - span, 0, step.number};
        continue;
      }
      step.mask_effect = effect(step.head, step.first);
      if (!C::summarized || (step.mask_effect & kKeepsSome) != 0) break;
      // Hidden tiles come in long runs, so each lane looks at one of the next steps.
      const int ahead = int(lane) + 1, first = step.first + ahead * parts * C::columns;
      const bool stops = first >= passing.end || (effect(step.head, first) & kKeepsSome) != 0;
      const int skipped = combine_lanes<1, 32, Least<S32>>(stops ? ahead : 32);
      step.first += skipped * parts * C::columns;
      step.number += skipped;
    }
    return step;
  }

  // Runs the walk. For each step, body.fetch() starts to copy its tiles to a stage in threadgroup
  // memory, body.ready() prepares what arrived, and body.take() does the arithmetic. With two
  // stages, the next step is fetched during the arithmetic of this one.
  template <typename Body>
  inline void run(thread Body& body) const {
    constexpr bool ahead = C::stages == 2;
    Step step = start();
    if (ahead && !is_over(step)) body.fetch(step, 0);
    for (int stage = 0; !is_over(step); stage ^= int(ahead)) {
      const Step next = after(step);
      if (!ahead) body.fetch(step, 0);
      finish_copies();
      Tiling<C>::Products::publish_copies();
      body.ready(stage);
      synchronize();
      if (ahead && !is_over(next)) body.fetch(next, stage ^ 1);
      body.take(step, stage);
      if (!ahead) synchronize();
      step = next;
    }
    // If the walk had no steps, nothing has waited for the copies of the own tile yet.
    finish_copies();
  }
};

}  // namespace jmo
