// The kernel for fills, which computes each element from its index. A fill's operator is a struct
// with two functions:
//
//   from(settings)      makes the operator for one line
//   pack(first, input)  gives the pack whose elements have the indices from `first` on
//
// The first pack of a ragged line starts before the line, so `first` may have wrapped below zero.
#pragma once

#include "kernels/lib/fields.h"
#include "kernels/lib/settings.h"
#include "kernels/lines/tile.h"

namespace jmo {

template <typename Walk, typename Op>
struct Fill {
  // The threads exchange nothing, so any of them may return early.
  static inline void run(const device uchar* input, const device uint* all_settings,
                         device uchar* output, constant Params& p, ulong group, uint tid) {
    using C = typename Walk::Config;
    // Adjacent groups take adjacent parts of a line, so that they write adjacent memory.
    const ulong line_group = quotient(group, p.parts);
    const ulong part = group - line_group * p.parts;
    const Task task = assign_part<Walk>(p, line_group, part, tid);
    if (!task.exists) return;

    const Settings settings = Settings::nth(all_settings, task.start.line[0], C::fields);
    const Op op = Op::from(settings);
    const ulong index_of_offset_zero =
        settings.whole(FullFields::first) - quotient(task.start.input, p.period) * p.period;
#pragma unroll 1
    for (ulong t = task.first_tile; t < task.end_tile; ++t) {
      const Footprint<C> at = Walk::footprint(p, task, t);
      if (!at.inside) continue;
      Packs<C> packs = {};
      if (C::inputs) packs = load_packs<C>(input, p, at);
#pragma unroll
      for (int k = 0; k < C::depth; ++k) {
        packs.at[k] = op.pack(index_of_offset_zero + at.offset[k], packs.at[k]);
      }
      store_packs<C>(output, at, packs);
    }
  }
};

}  // namespace jmo
