// The order of the 64-bit fields in each op's settings, which are the operand that holds the
// parameters of a fill or of sampling. docs/ffi.md says what each field holds. Host code includes
// this file too.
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

// The op `normal` has all of these fields, and `uniform` has all but `accurate`.
struct FloatDrawFields {
  enum { first, key, shift, scale, whole, accurate, count };
};

struct RandintFields {
  enum { first, high_key, low_key, least, span, multiplier, mask, count };
};

struct GradientFields {
  enum { first, label, max, scale, miss, hit, count };
};

// The op `sample_with_min_p` has all of these fields, and `sample` has all but `min_p`.
struct SampleFields {
  enum { first, key, temperature, top_k, top_p, min_p, count };
};

}  // namespace jmo
