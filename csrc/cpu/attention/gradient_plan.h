// The plan for attention's backward pass on the CPU.
#pragma once

#include "csrc/cpu/attention/function_plan.h"

namespace jmo::cpu {

// Adds the sums of the later parts to those of the first, in order, and returns the first.
template <class SumsOf>
float* add_parts(int parts, size_t floats, SumsOf sums_of) {
  float* sums = sums_of(0);
  for (int part = 1; part < parts; ++part) {
    std::transform(sums, sums + floats, sums_of(part), sums, std::plus());
  }
  return sums;
}

// Cuts the backward pass into tasks, so that no two tasks add to the same sum at once. A unit is
// one key head of one batch entry.
class GradientPlan {
 public:
  GradientPlan(const AttentionGradientProblem& problem, const AttentionKernels& kernels,
               const ThreadPool& pool);

  void run() const;

 private:
  // One side of a unit's scores: either its rows or its keys. A side may be cut into parts, and
  // each part then has its own copy of the other side's sums.
  struct Side {
    int size;
    int tile;
    int part = size;

    int tiles() const { return pieces(size, tile); }
    int parts() const { return pieces(size, part); }
    Range operator[](int index) const { return piece({0, size}, tile, index); }
    Range part_at(int index) const { return piece({0, size}, part, index); }
  };
  class Wave;

  Block block_of(uint64_t unit, Range rows) const;
  void start_queries(const Block& block, void* scratch) const;
  void write_queries(const Block& block, float* sums, void* scratch) const;
  template <class Walk, class Finish>
  void walk_parts(const Side& side, size_t passing_floats, size_t held_floats, Walk walk,
                  Finish finish) const;
  void walk_along_keys() const;
  void walk_along_rows() const;
  void sum_bias_gradient() const;

  const AttentionGradientProblem& problem_;
  const AttentionKernels& kernels_;
  const ThreadPool& pool_;
  const AttentionShape& shape_;
  const Entries entries_;
  const FunctionPlan functions_;
  const AttentionGradient call_;
  const uint64_t units_;
  const size_t pitch_;
  const uint64_t threads_;
  const Slots scratch_;
  Side rows_, keys_;
};

}  // namespace jmo::cpu
