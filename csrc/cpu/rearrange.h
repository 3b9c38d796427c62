// Copies that change the order of elements and not their bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jmo::cpu {

// Both matrices are dense, and `source` is height x width.
void transpose(const void* source, void* target, size_t height, size_t width, size_t element_bytes);

// A matrix whose element (i, j) lies at offset rows[i] + columns[j].
struct Scattered {
  const uint64_t* rows;
  size_t height;
  const uint64_t* columns;
  size_t width;
};

// To and from a dense matrix.
void gather(const void* source, const Scattered& where, void* dense, size_t element_bytes);
void scatter(const void* dense, void* target, const Scattered& where, size_t element_bytes);

}  // namespace jmo::cpu
