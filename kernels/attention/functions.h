// Gives the user's score and mask functions their arguments. The planner writes those functions
// into C, and docs/ffi.md says how the words are numbered.
#pragma once

#include "kernels/attention/entry.h"
#include "kernels/formula/steps.h"
#include "kernels/prelude/matrix.h"

namespace jmo {

// Stands for a function that the call does not have, or has no use for.
struct NoFunction {
  template <typename Words, typename Distances>
  static inline Array<float, 4> at(Words, Words, Distances, Tables) {
    return {};
  }
};

// The fields and the tables of one batch entry.
template <typename C>
struct Arguments {
  static constant constexpr int query_words = C::query_floats + C::query_ints;
  static constant constexpr int key_words = C::key_floats + C::key_ints;

  // The fields and the position of one query or one key. A key's words start with the score, so
  // there is a spare.
  using Words =
      Array<uint, 1 + (query_words > key_words ? query_words : key_words) + kPositionWords>;

  constant AttentionShape* shape;
  Fields queries;
  Fields keys;
  Fields tables;

  static inline Fields in_entry(Fields fields, constant AttentionShape& shape, ulong entry,
                                constant FieldStrides& strides) {
    return {fields.floats + start_in(shape, entry, strides.floats),
            fields.ints + start_in(shape, entry, strides.ints)};
  }

  static inline Arguments of(Inputs inputs, constant AttentionShape& shape, ulong entry) {
    if (!C::has_score_function && !C::has_mask_function) return {};
    return {&shape, in_entry(inputs.query_fields, shape, entry, shape.query_fields),
            in_entry(inputs.key_fields, shape, entry, shape.key_fields),
            in_entry(inputs.tables, shape, entry, shape.tables)};
  }

  static inline ulong offset(constant Strides& strides, int head, int position) {
    return uint(head) * strides.head + uint(position) * strides.query;
  }

  // Returns the address of one field of a key, or of a query in some head.
  template <bool OfKey>
  inline const device uint* field(int head, int position, int word) const {
    constexpr int floats = OfKey ? C::key_floats : C::query_floats;
    constant FieldStrides& strides = OfKey ? shape->key_fields : shape->query_fields;
    const Fields fields = OfKey ? keys : queries;
    return word < floats ? fields.floats + offset(strides.floats, head, position) + word
                         : fields.ints + offset(strides.ints, head, position) + (word - floats);
  }

  template <bool OfKey>
  static inline Words with_position(Words words, int position) {
    constexpr int end = OfKey ? 1 + key_words : query_words;
    words.at[end] = uint(position);
    words.at[end + 1] = as_type<uint>(float(position));
    return words;
  }

  // A position past the end gets the fields of the last one.
  template <bool OfKey>
  inline Words load(int head, int position) const {
    Words words = {};
#pragma unroll
    for (int i = 0; i < (OfKey ? key_words : query_words); ++i) {
      const int last = (OfKey ? shape->keys : shape->queries) - 1;
      words.at[i + OfKey] = *field<OfKey>(head, smaller(position, last), i);
    }
    return with_position<OfKey>(words, position);
  }

  // Starts to copy the fields of a passing tile to threadgroup memory, one field after another.
  template <bool OfKeys>
  inline void fetch(threadgroup uchar* memory, int head, int first, Worker worker) const {
    constexpr int count = OfKeys ? key_words : query_words;
#pragma unroll 1
    for (int i = worker.number(); count > 0 && i < C::columns; i += 32 * C::simdgroups) {
#pragma unroll
      for (int word = 0; word < count; ++word) {
        start_copy<uint>(
            memory + 4 * (word * C::columns + i),
            reinterpret_cast<const device uchar*>(field<OfKeys>(head, first + i, word)),
            first + i < (OfKeys ? shape->keys : shape->queries));
      }
    }
  }

  // Reads what fetch() copied for an even column of the tile, or for the next if `odd` is 1. If all
  // the queries have the same floats, such as their head's slope, the first column stands for all.
  template <bool OfKey>
  static inline Words staged(const threadgroup uchar* memory, int column, int odd) {
    Words words = {};
#pragma unroll
    for (int i = 0; i < (OfKey ? key_words : query_words); ++i) {
      const bool is_shared = !OfKey && C::queries_share_floats && i < C::query_floats;
      const Pack<U32, 2> pair = *reinterpret_cast<const threadgroup Pack<U32, 2>*>(
          memory + 4 * (i * C::columns + (is_shared ? 0 : column)));
      words.at[i + OfKey] = pair.get(is_shared ? 0 : odd);
    }
    return words;
  }

  inline Tables tables_of(int head) const {
    return {
        reinterpret_cast<const device uchar*>(tables.floats +
                                              offset(shape->tables.floats, head, 0)),
        reinterpret_cast<const device uchar*>(tables.ints + offset(shape->tables.ints, head, 0))};
  }

  inline bool keeps(int head, Words query, Words key) const {
    return !C::has_mask_function || C::MaskFunction::at(query, key, key, tables_of(head)).at[0] < 0;
  }
};

}  // namespace jmo
