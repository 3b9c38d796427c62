// The order of the 64-bit fields in each op's settings. docs/ffi.md says what they hold. Host code
// includes this file too.
#pragma once

namespace jmo {

struct FullFields {
  enum { first, bits, count };
};

struct SequenceFields {
  enum { first, start, step, last, count };
};

struct TrigFields {
  enum { first, sine, absolute, count };
};

struct SparsifyFields {
  enum { first, count };
};

// Uniform has all but the last.
struct FloatDrawFields {
  enum { first, key, shift, scale, whole, accurate, count };
};

struct RandintFields {
  enum { first, high_key, low_key, least, span, multiplier, mask, count };
};

struct GradientFields {
  enum { first, label, peak, scale, miss, hit, count };
};

// The op named "sample" has all but the last.
struct SampleFields {
  enum { first, key, temperature, top_k, top_p, min_p, count };
};

}  // namespace jmo
