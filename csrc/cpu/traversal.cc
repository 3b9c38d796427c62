// Runs a softmax or a reduction on the CPU. It hands groups of lines, or parts of them, to the
// threads, and takes each through the kernels one tile at a time.
#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/parallel.h"
#include "csrc/cpu/planners.h"
#include "csrc/cpu/tiles.h"

namespace jmo::cpu {
namespace {

struct alignas(kCacheLine) CacheLine {
  unsigned char bytes[kCacheLine];
};

// Memory that a task can do without, so that the task need not throw if the allocation fails.
struct Scratch {
  explicit Scratch(size_t wanted)
      : data(wanted > 0 ? new (std::nothrow) CacheLine[wanted / kCacheLine] : nullptr),
        bytes(data ? wanted / kCacheLine * kCacheLine : 0) {}

  std::unique_ptr<CacheLine[]> data;
  size_t bytes;
};

struct Walk {
  const Problem& problem;
  Arrays arrays;
  Plan plan;
  double correction;
};

// Carries out the passes of one task, and holds the memory that they need.
class Worker {
 public:
  explicit Worker(const Walk& walk) : walk_(walk), tiles_(walk.problem, walk.arrays, walk.plan) {}

  void select(uint64_t index) {
    group_ = plan_.group(index);
    tiles_.select(group_);
    if (!kernels_.write) return;
    if (kernels_.value_bytes == sizeof(double)) {
      read_scales(scales_.f64);
    } else {
      read_scales(scales_.f32);
    }
  }

  // Runs all the passes for the selected group.
  void run(const Scratch& scratch) {
    const Part all = plan_.part(0);
    if (plan_.in_cache) {
      kernels_.in_cache(tiles_.read(all.begin, all.end),
                        {&scales_, states_, spare_, scratch.data.get(), scratch.bytes});
      return tiles_.flush();
    }
    accumulate(all);
    if (kernels_.write) {
      write(states_, all);
    } else {
      finish(states_);
    }
  }

  // Runs the first pass over a part, and returns its states, which have a lane for each line.
  const void* accumulate(Part part) {
    const size_t count = kernels_.merge_lanes ? group_.lines : plan_.states(group_.lines);
    const uint64_t span = plan_.rows ? kSpan : kColumnSpan;
    for (uint64_t position = part.begin; position < part.end;) {
      const uint64_t end = std::min(part.end, (position | (span - 1)) + 1);
      void* states = position == part.begin ? states_ : spare_;
      kernels_.start(states, count, &scales_);
      while (position < end) {
        const Tile& tile = tiles_.read(position, end);
        kernels_.accumulate(tile, states);
        position += tile.steps;
      }
      if (states != states_) kernels_.merge(states_, states, count);
    }
    if (kernels_.merge_lanes) kernels_.merge_lanes(states_, group_.lines);
    return states_;
  }

  // Stores the results of a reduction.
  void finish(const void* states) {
    void* output = result(walk_.arrays.output, info(problem_.op).values);
    const bool narrowed = output && kernels_.narrow;
    kernels_.finish(states, group_.lines,
                    {narrowed ? spare_ : output, result(walk_.arrays.positions, 1), problem_.index,
                     walk_.correction});
    if (narrowed) kernels_.narrow(spare_, output, group_.lines);
  }

  // Runs the second pass over a part, given the states of the whole lines.
  void write(const void* states, Part part) {
    kernels_.finish(states, group_.lines, {spare_, nullptr, problem_.index, 0});
    for (uint64_t position = part.begin; position < part.end;) {
      const Tile& tile = tiles_.read(position, part.end);
      kernels_.write(tile, spare_);
      tiles_.flush();
      position += tile.steps;
    }
  }

 private:
  template <class T>
  void read_scales(T* scales) const {
    const size_t given = walk_.arrays.scale ? group_.lines : 0;
    const T* source = walk_.arrays.scale.as<const T>();
    if (given > 0) {
      for_each_offset(
          problem_.geometry.kept, group_.first, given,
          [&](size_t i, const Offsets& offsets) { scales[i] = source[offsets.line[0]]; });
    }
    std::fill(scales + given, scales + plan_.states(group_.lines) * kernels_.lanes, T(1));
  }

  void* result(const Argument& array, size_t per_line) const {
    if (!array) return nullptr;
    return array.as<unsigned char>() + group_.first * per_line * info(array.dtype).bytes;
  }

  const Walk& walk_;
  const Problem& problem_ = walk_.problem;
  const Plan& plan_ = walk_.plan;
  const Kernels& kernels_ = plan_.kernels;
  Group group_{};
  Tiles tiles_;
  CacheLine states_[kStateBytes / sizeof(CacheLine)];
  // This holds the states of a later span, and afterwards the finished values.
  CacheLine spare_[kStateBytes / sizeof(CacheLine)];

  // A scale is at most half of the state that holds it, so half of kStateBytes is enough.
  union {
    float f32[kStateBytes / 2 / sizeof(float)];
    double f64[kStateBytes / 2 / sizeof(double)];
  } scales_;
};

void traverse_whole_lines(const Walk& walk, const ThreadPool& pool) {
  const Plan& plan = walk.plan;
  const uint64_t batch = plan.groups_per_task;
  const uint64_t tasks = (plan.groups + batch - 1) / batch;
  const uint64_t scratch_bytes =
      std::min(plan.stash_bytes(), plan.scratch_bytes / concurrency(pool, tasks));
  parallel_for(pool, tasks, [&](uint64_t task) {
    const Scratch scratch(scratch_bytes);
    Worker worker(walk);
    const uint64_t end = std::min(plan.groups, (task + 1) * batch);
    for (uint64_t group = task * batch; group < end; ++group) {
      worker.select(group);
      worker.run(scratch);
    }
  });
}

// Each task takes one part of one group. The calling thread then merges the parts' states in order.
void traverse_parts(const Walk& walk, const ThreadPool& pool) {
  const Plan& plan = walk.plan;
  const Kernels& kernels = plan.kernels;
  const uint64_t tasks = plan.groups * plan.parts;
  const size_t pitch =
      (plan.states(plan.group_lines) * kernels.state_bytes - 1) / sizeof(CacheLine) + 1;
  const std::unique_ptr<CacheLine[]> partials(new CacheLine[tasks * pitch]);
  const auto states = [&](uint64_t group, uint64_t part) {
    return &partials[(group * plan.parts + part) * pitch];
  };
  const auto count = [&](uint64_t group) { return plan.states(plan.group(group).lines); };
  const auto for_each_part = [&](auto visit) {
    parallel_for(pool, tasks, [&](uint64_t task) {
      Worker worker(walk);
      worker.select(task / plan.parts);
      visit(worker, task / plan.parts, task % plan.parts);
    });
  };

  for_each_part([&](Worker& worker, uint64_t group, uint64_t part) {
    std::memcpy(states(group, part), worker.accumulate(plan.part(part)),
                count(group) * kernels.state_bytes);
  });
  for (uint64_t group = 0; group < plan.groups; ++group) {
    for (uint64_t part = 1; part < plan.parts; ++part) {
      kernels.merge(states(group, 0), states(group, part), count(group));
    }
  }
  if (kernels.write) {
    return for_each_part([&](Worker& worker, uint64_t group, uint64_t part) {
      worker.write(states(group, 0), plan.part(part));
    });
  }
  parallel_for(ThreadPool(), plan.groups, [&](uint64_t group) {
    Worker worker(walk);
    worker.select(group);
    worker.finish(states(group, 0));
  });
}

Job job(const Problem& problem, const Arrays& arrays, double correction = 0) {
  const Walk walk{problem, arrays, make_plan(problem, arrays, selectors()), correction};
  const bool rows = problem.geometry.rows;
  if (walk.plan.parts == 1) {
    return {rows ? "rows" : "columns", [walk](auto& pool) { traverse_whole_lines(walk, pool); }};
  }
  return {rows ? "split_rows" : "split_columns",
          [walk](auto& pool) { traverse_parts(walk, pool); }};
}

}  // namespace

Job plan(const SoftmaxProblem& problem) {
  const Call& call = problem.call;
  return job(problem,
             {call["mask"], call["output"], Arrays::kNone, call["scale"], call["lengths"]});
}

Job plan(const TangentProblem& problem) {
  const Call& call = problem.call;
  return job(problem, {call["mask"], call["output"], Arrays::kNone, call["scale"], call["lengths"],
                       call["tangent"]});
}

Job plan(const ReduceProblem& problem) {
  const Call& call = problem.call;
  return job(problem, {call["mask"], call["values"], call["positions"]}, problem.correction);
}

}  // namespace jmo::cpu
