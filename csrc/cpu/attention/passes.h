// Declares the functions that forward.cc, backward.cc and rows.cc define. AttentionKernels, in
// tasks.h, says what each does.
#pragma once

#include "csrc/cpu/attention/tasks.h"

namespace jmo::cpu::JMO_ISA::attention {

size_t scratch_bytes(const Attention& call);
size_t state_bytes(const Attention& call);
void find_spans(const Attention& call, const Block& block, Span* spans, void* scratch);
void attend(const Attention& call, const Block& block, Range keys, void* state, void* scratch);
void finish(const Attention& call, const Block& block, void* states, int parts, void* scratch);

size_t gradient_scratch_bytes(const Attention& call);
void start_queries(const AttentionGradient& call, const Block& block, void* scratch);
void add_terms(const AttentionGradient& call, const Block& block, Range keys,
               const GradientSums& sums, void* scratch);
void write_queries(const AttentionGradient& call, const Block& block, float* sums, void* scratch);
void write_keys(const AttentionGradient& call, const Block& block, Range keys,
                const GradientSums& sums);
void add_score_gradient(const AttentionGradient& call, const Block& block, Range keys, float* sums,
                        size_t pitch, void* scratch);

}  // namespace jmo::cpu::JMO_ISA::attention
