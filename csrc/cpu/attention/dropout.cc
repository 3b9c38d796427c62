#include "csrc/cpu/attention/dropout.h"

#include "csrc/cpu/simd/threefry.h"

namespace jmo::cpu::JMO_ISA::attention {
namespace {

template <size_t kVectors>
void draw(const DropoutSettings& settings, bool is_wide, uint64_t index, float factor, float* to) {
  const auto first = static_cast<uint32_t>(index);
  Threefry<kVectors> state;
#pragma GCC unroll 8
  for (size_t i = 0; i < kVectors; ++i) {
    state.low[i] = first + (bit_cast<Words>(iota<float>()) + uint32_t(i * kWidth));
    // A comparison gives -1 where the low word has wrapped.
    state.high[i] = uint32_t(index >> 32) - bit_cast<Words>(state.low[i] < first);
  }
  state.encrypt(uint64_t{settings.key[1]} << 32 | settings.key[0]);
  const uint32_t low_limit = settings.limit[0], high_limit = settings.limit[1];
#pragma GCC unroll 8
  for (size_t i = 0; i < kVectors; ++i) {
    const Words high = state.high[i], low = state.low[i];
    if (is_wide) {
      const auto drops = (high > high_limit) | ((high == high_limit) & (low > low_limit));
      store(to + i * kWidth, zero_where(drops, splat(factor)));
    } else {
      store(to + i * kWidth, zero_where((high ^ low) > low_limit, splat(factor)));
    }
  }
}

}  // namespace

Draws::Draws(const Attention& call, const Entry& entry, uint64_t index, Range keys, float factor)
    : keys_(whole_vectors(keys)) {
  constexpr int kTogether = kInterleaved * kWidth;
  const auto settings = read<DropoutSettings>(entry.dropout);
  const bool is_wide = call.dropout_bits == 64;
  int j = keys_.begin;
  for (; j + kTogether <= keys_.end; j += kTogether)
    draw<kInterleaved>(settings, is_wide, index + j, factor, factors_ + j);
  for (; j < keys_.end; j += kWidth) draw<1>(settings, is_wide, index + j, factor, factors_ + j);
}

void Draws::apply(float* row) const {
  for (int j = keys_.begin; j < keys_.end; j += kWidth) {
    store(row + j, load<float>(row + j) * load<float>(factors_ + j));
  }
}

}  // namespace jmo::cpu::JMO_ISA::attention
