#include "csrc/cpu/attention/functions.h"

#include "csrc/cpu/formula/interpreter.h"

namespace jmo::cpu::JMO_ISA::attention {
namespace {

constexpr int kStripKeys = kShortStripVectors * kWidth;
static_assert(kTileKeys % kStripKeys == 0);

}  // namespace

TileFunction::TileFunction(const Attention& call, const Function& function, Arena& arena)
    : call_(call),
      function_(function),
      frames_(arena.take<char>(kTileKeys / kStripKeys * function.frame_bytes)) {
  static_assert(kTileKeys / kStripKeys <= kMostStrips);
}

// The lanes past the last key repeat it.
void TileFunction::fill(const Entry& entry, int first_key, char* frame, bool has_constants) const {
  const int last = call_.shape.keys - 1, floats = call_.key_fields.floats;
  for (size_t i = 0; i < function_.source_count; ++i) {
    const auto [offset, group, word] = function_.sources[i];
    uint32_t* lanes = reinterpret_cast<uint32_t*>(frame + offset);
    if (group == Source::kConstant) {
      for (int j = 0; !has_constants && j < kStripKeys; ++j) lanes[j] = uint32_t(word);
      continue;
    }
    const int field = int(word) - 1;  // The score comes before a key's fields.
    if (const int number = field - call_.key_fields.all; number >= 0) {
      for (int j = 0; j < kStripKeys; ++j)
        lanes[j] = position_word(smaller(first_key + j, last), number);
      continue;
    }
    const bool is_float = field < floats;
    const uint32_t* from =
        is_float ? entry.key_fields.floats + field : entry.key_fields.ints + (field - floats);
    const FieldStrides& strides = call_.shape.key_fields;
    const uint64_t stride = is_float ? strides.floats.query : strides.ints.query;
    for (int j = 0; j < kStripKeys; ++j) lanes[j] = from[smaller(first_key + j, last) * stride];
  }
}

void TileFunction::run(const Entry& entry, int first_key, Range keys, const FunctionRows& rows) {
  const FieldStrides& tables = call_.shape.tables;
  for (int strip = keys.begin / kStripKeys; strip * kStripKeys < keys.end; ++strip) {
    const int column = strip * kStripKeys;
    char* const frame = frames_ + strip * function_.frame_bytes;
    if (int& framed = framed_keys_[strip]; framed != first_key + column) {
      fill(entry, first_key + column, frame, framed >= 0);
      framed = first_key + column;
    }
    interpret<float, kShortStripVectors>({function_.code, function_.code_size, frame,
                                          entry.tables.floats + rows.head * tables.floats.head,
                                          entry.tables.ints + rows.head * tables.ints.head,
                                          reinterpret_cast<const char*>(rows.words),
                                          query_words(call_) * sizeof(uint32_t), size_t(rows.count),
                                          reinterpret_cast<char*>(rows.results.data + column),
                                          rows.results.pitch * sizeof(float), nullptr, nullptr,
                                          reinterpret_cast<const char*>(rows.scores.data + column),
                                          rows.scores.pitch * sizeof(float), rows.scale});
  }
}

}  // namespace jmo::cpu::JMO_ISA::attention
