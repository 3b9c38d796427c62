// Reads the settings of one line, which are the parameters of a fill or of sampling. fields.h
// numbers their fields.
#pragma once

namespace jmo {

// The 64-bit fields are read as 32-bit words, because the buffer is not promised any wider
// alignment.
struct Settings {
  const device uint* words;

  static inline Settings nth(const device uint* all_settings, ulong n, int fields) {
    return {all_settings + n * (2 * fields)};
  }

  inline uint low(int field) const { return words[2 * field]; }
  inline uint high(int field) const { return words[2 * field + 1]; }
  inline ulong whole(int field) const { return ulong(high(field)) << 32 | low(field); }
  inline float real(int field) const { return as_type<float>(low(field)); }
};

}  // namespace jmo
