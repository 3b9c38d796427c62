// Declares the functions that select each family's kernels, within one instruction set. Some
// families have several only so that their files compile in parallel.
#pragma once

#include "csrc/cpu/kernels.h"

namespace jmo::cpu::JMO_ISA {

Kernels select_softmax(const Request& request);
Kernels select_float_reduction(const Request& request);
Kernels select_integer_reduction(const Request& request);
Kernels select_statistics(const Request& request);
FillKernel select_fill(Op op, DType dtype);
FillKernel select_random_fill(Op op, DType dtype);
SampleKernel select_sample(DType dtype);
void top_k(const Selection& task);

namespace pairwise {
void run(const Pairs& pairs, const PairTask& task);
void merge(const Pairs& pairs, Finding* findings, const Finding* later, size_t lines);
void write(const Pairs& pairs, const Finding* findings, size_t first_line, size_t lines);
}  // namespace pairwise

}  // namespace jmo::cpu::JMO_ISA
