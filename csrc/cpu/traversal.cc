#include "csrc/cpu/traversal.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "csrc/cpu/parallel.h"
#include "csrc/cpu/tiles.h"

namespace jmo::cpu {
namespace {

struct alignas(kCacheLine) CacheLine {
  unsigned char bytes[kCacheLine];
};

// Memory that a task can do without, so that it has no need to throw.
struct Scratch {
  explicit Scratch(size_t wanted)
      : data(wanted > 0 ? new (std::nothrow) CacheLine[wanted / kCacheLine] : nullptr),
        bytes(data ? wanted / kCacheLine * kCacheLine : 0) {}

  std::unique_ptr<CacheLine[]> data;
  size_t bytes;
};

// The steps of a task, with the memory that they need.
class Worker {
 public:
  Worker(const Problem& problem, const Buffers& buffers, const Plan& plan)
      : problem_(problem),
        buffers_(buffers),
        plan_(plan),
        kernels_(plan.kernels),
        tiles_(problem, buffers, plan) {}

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

  // Everything for the selected group.
  void run(const Scratch& scratch) {
    const Part all = plan_.part(0);
    if (plan_.in_cache) {
      kernels_.in_cache(tiles_.read(all.begin, all.end),
                        {&scales_, states_, scratch.data.get(), scratch.bytes});
      return tiles_.flush();
    }
    accumulate(all);
    if (kernels_.write) {
      write(states_, all);
    } else {
      finish(states_);
    }
  }

  // Returns the part's states, with a lane for each line.
  const void* accumulate(Part part) {
    const size_t count = plan_.rows ? group_.lines : plan_.states(group_.lines);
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
    if (plan_.rows) kernels_.merge_lanes(states_, group_.lines);
    return states_;
  }

  // Stores a reduction's results.
  void finish(const void* states) {
    const OpInfo& op = info(problem_.op);
    void* output =
        op.yields == Yields::kNothing ? nullptr : result(kOutput, problem_.output, op.values);
    const bool narrowed = output && kernels_.narrow;
    kernels_.finish(
        states, group_.lines,
        {narrowed ? spare_ : output, op.indexed ? result(kIndex, problem_.index, 1) : nullptr,
         problem_.index, problem_.correction});
    if (narrowed) kernels_.narrow(spare_, output, group_.lines);
  }

  // The second pass, given the states of the whole lines.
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
    const size_t given = problem_.has_scale ? group_.lines : 0;
    const T* source = static_cast<const T*>(buffers_[kScale].data);
    if (given > 0) {
      for_each_offset(problem_.geometry.kept, group_.first, given,
                      [&](size_t i, const Offsets& offsets) { scales[i] = source[offsets.scale]; });
    }
    std::fill(scales + given, scales + plan_.states(group_.lines) * kernels_.lanes, T(1));
  }

  void* result(Slot slot, DType dtype, size_t per_line) const {
    return static_cast<unsigned char*>(buffers_[slot].data) +
           group_.first * per_line * info(dtype).bytes;
  }

  const Problem& problem_;
  const Buffers& buffers_;
  const Plan& plan_;
  const Kernels& kernels_;
  Group group_{};
  Tiles tiles_;
  CacheLine states_[kStateBytes / sizeof(CacheLine)];
  CacheLine spare_[kStateBytes / sizeof(CacheLine)];  // a later span's states, then finished values

  // A state that holds a scale holds at least as much again.
  union {
    float f32[kStateBytes / 2 / sizeof(float)];
    double f64[kStateBytes / 2 / sizeof(double)];
  } scales_;
};

void traverse_whole_lines(const Problem& problem, const Buffers& buffers, const Plan& plan,
                          const ThreadPool& pool) {
  const uint64_t batch = plan.groups_per_task;
  const uint64_t tasks = (plan.groups + batch - 1) / batch;
  const uint64_t scratch_bytes =
      std::min(plan.stash_bytes(), plan.scratch_bytes / concurrency(pool, tasks));
  parallel_for(pool, tasks, [&](uint64_t task) {
    const Scratch scratch(scratch_bytes);
    Worker worker(problem, buffers, plan);
    const uint64_t end = std::min(plan.groups, (task + 1) * batch);
    for (uint64_t group = task * batch; group < end; ++group) {
      worker.select(group);
      worker.run(scratch);
    }
  });
}

// A task takes one part of one group. The parts' states are merged in order, on this thread.
void traverse_parts(const Problem& problem, const Buffers& buffers, const Plan& plan,
                    const ThreadPool& pool) {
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
      Worker worker(problem, buffers, plan);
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
    Worker worker(problem, buffers, plan);
    worker.select(group);
    worker.finish(states(group, 0));
  });
}

}  // namespace

void traverse(const Problem& problem, const Buffers& buffers, const Plan& plan,
              const ThreadPool& pool) {
  if (plan.parts == 1) {
    traverse_whole_lines(problem, buffers, plan, pool);
  } else {
    traverse_parts(problem, buffers, plan, pool);
  }
}

}  // namespace jmo::cpu
