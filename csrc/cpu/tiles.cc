// Builds tiles in each of the ways that Access lists, and widens and narrows their elements.
#include "csrc/cpu/tiles.h"

#include <algorithm>
#include <cstring>

namespace jmo::cpu {

Tiles::Tiles(const Problem& problem, const Arrays& arrays, const Plan& plan)
    : problem_(problem),
      arrays_(arrays),
      plan_(plan),
      element_bytes_(info(problem.input).bytes),
      elements_(problem.geometry.elements()),
      mask_bytes_(arrays.mask ? info(arrays.mask.dtype).bytes : 1),
      writes_(plan.kernels.write != nullptr),
      across_(plan.rows ? problem.geometry.kept.back() : problem.geometry.reduced.back()) {}

void Tiles::select(Group group) {
  group_ = group;
  origin_ = locate(problem_.geometry.kept, group.first);
  tile_.lines = group.lines;
  tile_.steps = 0;
  if (plan_.tabled) line_table_.fill(problem_.geometry.kept, group.first, group.lines);
}

const Tile& Tiles::read(uint64_t position, uint64_t end) {
  // If the lines fit in one tile, the second pass finds that tile still there.
  if (tile_.position == position && tile_.steps == end - position) return tile_;
  tile_.position = position;
  tile_.steps = std::min(plan_.tile_steps, end - position);
  if (plan_.access == Access::kStrided) {
    read_strided();
  } else {
    read_rearranged();
  }
  return tile_;
}

void Tiles::flush() {
  const Convert narrow = plan_.kernels.narrow;
  const size_t count = tile_.lines * tile_.steps;
  unsigned char* target = element(arrays_.output, offset_);
  switch (plan_.access) {
    case Access::kStrided:
      if (!narrow) return;
      if (across_.stride == width()) return narrow(&input_, target, count);
      for (size_t i = 0; i < height(); ++i) {
        narrow(input_.bytes + i * width() * plan_.kernels.tile_bytes,
               target + i * across_.stride * element_bytes_, width());
      }
      return;
    case Access::kTransposed:
    case Access::kUnzipped:
      transpose_tile(&input_, narrow ? spare_.bytes : target, true);
      if (narrow) narrow(&spare_, target, count);
      return;
    case Access::kGathered:
      if (narrow) narrow(&input_, &spare_, count);
      scatter(narrow ? &spare_ : &input_, arrays_.output.data,
              scattered(line_table_.input, step_table_.input), element_bytes_);
      return;
  }
}

void Tiles::Table::fill(const std::vector<Dim>& dims, uint64_t first, size_t count) {
  for_each_offset(dims, first, count, [this](size_t i, const Offsets& offsets) {
    input[i] = offsets.input;
    mask[i] = offsets.mask;
  });
}

template <class Visit>
void Tiles::for_each_length(Visit visit) const {
  const auto* lengths = arrays_.lengths.as<const int32_t>();
  const int64_t position = tile_.position;
  const int64_t steps = tile_.steps;
  for_each_offset(problem_.geometry.kept, group_.first, group_.lines,
                  [&](size_t i, const Offsets& offsets) {
                    visit(i, std::clamp<int64_t>(lengths[offsets.line[1]] - position, 0, steps));
                  });
}

void Tiles::read_strided() {
  const std::vector<Dim>& reduced = problem_.geometry.reduced;
  if (reduced.size() > 1) {
    const uint64_t segment = reduced.back().size;
    tile_.steps = std::min<uint64_t>(tile_.steps, segment - tile_.position % segment);
  }
  const Offsets along = locate(reduced, tile_.position);
  offset_ = origin_.input + along.input;
  if (arrays_.mask) read_strided_mask(origin_.mask + along.mask);
  if (arrays_.lengths) {
    for_each_length([this](size_t i, size_t count) { live_steps_[i] = count; });
    tile_.live_steps = live_steps_;
  }
  if (plan_.kernels.widen) {
    tile_.input = widen_strided(problem_.main, input_);
    if (arrays_.tangent) tile_.tangent = widen_strided(arrays_.tangent, tangent_);
    tile_.output = &input_;
    tile_.stride = width();
    tile_.readable = kStageBytes / plan_.kernels.tile_bytes;
  } else {
    tile_.input = element(problem_.main, offset_);
    if (arrays_.tangent) tile_.tangent = element(arrays_.tangent, offset_);
    if (writes_) tile_.output = element(arrays_.output, offset_);
    tile_.stride = across_.stride;
    tile_.readable = elements_ - offset_;
  }
}

const void* Tiles::widen_strided(const Argument& array, Stage& stage) const {
  const Kernels& kernels = plan_.kernels;
  if (across_.stride == width() && !tile_.live_steps) {
    kernels.widen(element(array, offset_), &stage, height() * width());
    return &stage;
  }
  for (size_t i = 0; i < height(); ++i) {
    kernels.widen(element(array, offset_ + i * across_.stride),
                  stage.bytes + i * width() * kernels.tile_bytes,
                  tile_.live_steps ? tile_.live_steps[i] : width());
  }
  return &stage;
}

void Tiles::read_strided_mask(uint64_t offset) {
  const Geometry& geometry = problem_.geometry;
  const uint8_t* mask = arrays_.mask.as<const uint8_t>() + offset * mask_bytes_;
  if ((plan_.rows ? geometry.reduced : geometry.kept).back().mask_stride != 0) {
    tile_.mask = mask;
    tile_.mask_stride = across_.mask_stride;
    tile_.mask_readable = arrays_.mask.bytes() / mask_bytes_ - offset;
    return;
  }
  for (size_t i = 0; i < height(); ++i) {
    repeat(mask + i * across_.mask_stride * mask_bytes_, mask_.bytes + i * width() * mask_bytes_,
           width(), mask_bytes_);
  }
  use_copied_mask();
}

void Tiles::use_copied_mask() {
  tile_.mask = &mask_;
  tile_.mask_stride = width();
  tile_.mask_readable = kStageBytes / mask_bytes_;
}

void Tiles::read_rearranged() {
  offset_ = origin_.input + tile_.position * problem_.geometry.reduced.back().stride;
  if (plan_.tabled) step_table_.fill(problem_.geometry.reduced, tile_.position, tile_.steps);
  tile_.input = rearrange(problem_.main, input_);
  if (arrays_.tangent) tile_.tangent = rearrange(arrays_.tangent, tangent_);
  tile_.output = &input_;
  tile_.stride = width();
  tile_.readable = kStageBytes / plan_.kernels.tile_bytes;
  if (plan_.masked) read_rearranged_mask();
}

const void* Tiles::rearrange(const Argument& array, Stage& stage) {
  const Convert widen = plan_.kernels.widen;
  const size_t count = tile_.lines * tile_.steps;
  if (plan_.access != Access::kGathered) {
    const unsigned char* source = element(array, offset_);
    if (widen) widen(source, &spare_, count);
    transpose_tile(widen ? spare_.bytes : source, &stage, false);
  } else {
    gather(array.data, scattered(line_table_.input, step_table_.input), widen ? &spare_ : &stage,
           element_bytes_);
    if (widen) widen(&spare_, &stage, count);
  }
  return &stage;
}

// Transposes the tile, whose elements are adjacent in memory. They form either one matrix of short
// rows, or several matrices of a few columns.
void Tiles::transpose_tile(const void* from, void* to, bool back) const {
  const size_t bytes = plan_.kernels.tile_bytes;
  size_t height = tile_.lines, width = tile_.steps;
  if (plan_.rows) height = tile_.steps, width = across_.size;
  if (back) std::swap(height, width);
  for (size_t done = 0; done < tile_.lines * tile_.steps; done += height * width) {
    const void* source = static_cast<const char*>(from) + done * bytes;
    void* target = static_cast<char*>(to) + done * bytes;
    if (bytes == 4 && plan_.transpose_words(source, target, height, width)) continue;
    transpose(source, target, height, width, bytes);
  }
}

void Tiles::read_rearranged_mask() {
  if (arrays_.mask) {
    gather(arrays_.mask.data, scattered(line_table_.mask, step_table_.mask), &mask_, mask_bytes_);
  } else {
    std::memset(&mask_, 1, tile_.lines * tile_.steps);
  }
  if (arrays_.lengths) {
    for_each_length([this, lines = tile_.lines, steps = tile_.steps](size_t i, size_t count) {
      for (size_t step = count; step < steps; ++step) mask_.bytes[step * lines + i] = 0;
    });
  }
  use_copied_mask();
}

Scattered Tiles::scattered(const uint64_t* lines, const uint64_t* steps) const {
  return {plan_.rows ? lines : steps, height(), plan_.rows ? steps : lines, width()};
}

unsigned char* Tiles::element(const Argument& array, uint64_t offset) const {
  return array.as<unsigned char>() + offset * element_bytes_;
}

}  // namespace jmo::cpu
