#include "csrc/core/axes.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "csrc/core/error.h"

namespace jmo {
namespace {

Word parse_word(std::string_view text) {
  Word word;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, word.fixed_size).ptr == end) return word;
  word.is_group = text[0] == '*';
  const size_t suffix = std::min(text.find_first_of("?=/"), text.size());
  word.name = text.substr(word.is_group, suffix - word.is_group);
  text.remove_prefix(suffix);
  word.broadcasts = text == "?";
  word.fixed_size = text == "=1" ? 1 : -1;
  if (text.substr(0, 1) == "/") word.divides = text.substr(1);
  return word;
}

}  // namespace

std::string describe(const Shape& shape) {
  std::string sizes;
  for (int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return "(" + sizes + ")";
}

void check_axes(const Shape& axes, size_t rank) {
  int64_t previous = -1;
  for (int64_t axis : axes) {
    if (axis <= std::exchange(previous, axis) || axis >= static_cast<int64_t>(rank)) {
      throw InvalidArgument("axes must ascend without repeats and lie within the input's rank");
    }
  }
}

Pattern::Pattern(std::string_view rest) : text(rest) {
  while (!rest.empty()) {
    const size_t length = std::min(rest.find(' '), rest.size());
    if (length) words.push_back(parse_word(rest.substr(0, length)));
    rest.remove_prefix(std::min(length + 1, rest.size()));
  }
}

NamedAxes::NamedAxes(std::function<Shape()> along, size_t arrays, size_t axes)
    : read_along_(std::move(along)) {
  arrays_.reserve(arrays);
  groups_.reserve(arrays);
  axes_.reserve(axes);
}

// Calls visit(index) for each axis of a group. It returns false if the group is not yet known.
template <typename Visit>
bool NamedAxes::for_each_member(std::string_view group, Visit visit) {
  if (arrays_.size() > 1 && (group == "kept" || group == "outer" || group == "inner")) {
    const int rank = arrays_[0].shape.size();
    if (!along_) check_axes(along_.emplace(read_along_()), rank);
    const int inner = along_->empty() ? rank : along_->front();
    for (int i = 0; i < rank; ++i) {
      const bool is_kept = !std::binary_search(along_->begin(), along_->end(), i);
      if (group == "kept" ? is_kept : (group == "outer") == (i < inner)) visit(i);
    }
    return true;
  }
  if (std::find(groups_.begin(), groups_.end(), group) == groups_.end()) return false;
  for (int i = 0, end = axes_.size(); i < end; ++i) {
    if (axes_[i].first == i && axes_[i].place >= 0 && axes_[i].word->name == group) visit(i);
  }
  return true;
}

// Finds the first axis that has this name of its own, or gives the index that the next axis gets.
int NamedAxes::find(std::string_view name) const {
  const auto is_named = [&](const Axis& axis) { return axis.place < 0 && axis.word->name == name; };
  return std::find_if(axes_.begin(), axes_.end(), is_named) - axes_.begin();
}

size_t NamedAxes::add(std::string_view name, const Pattern& pattern, const Shape& shape) {
  const Added& array = arrays_.emplace_back(Added{name, pattern.text, shape});
  size_t known = 0;
  const Word* fresh = nullptr;  // A group that is new takes the axes that the other words leave.
  for (const Word& word : pattern.words) {
    known += !word.is_group;
    if (!word.is_group || for_each_member(word.name, [&](int) { ++known; })) continue;
    if (fresh) refuse(array, "two of its groups are new, so their ranks are ambiguous");
    fresh = &word;
  }
  if (fresh ? shape.size() < known : shape.size() != known) {
    refuse(array,
           std::string("its rank must be ") + (fresh ? "at least " : "") + std::to_string(known));
  }

  const size_t start = axes_.size();
  for (const Word& word : pattern.words) {
    const auto append = [&](int first, int place) {
      axes_.push_back({&word, shape[axes_.size() - start], first, place});
    };
    if (&word == fresh) {
      groups_.push_back(word.name);
      for (size_t place = 0; place < shape.size() - known; ++place) append(axes_.size(), place);
    } else if (word.is_group) {
      for_each_member(word.name, [&](int i) { append(axes_[i].first, axes_[i].place); });
    } else {
      append(find(word.name), -1);
    }
  }
  return start;
}

// A name's size is that of the first axis that has the name, and neither broadcasts nor is fixed.
int64_t NamedAxes::size_of(int first) const {
  for (size_t i = first; i < axes_.size(); ++i) {
    const Axis& axis = axes_[i];
    if (axis.first == first && !axis.word->broadcasts && axis.word->fixed_size < 0)
      return axis.size;
  }
  return 1;
}

void NamedAxes::check_sizes() const {
  const Axis* axis = axes_.data();
  for (const Added& array : arrays_) {
    for (size_t i = 0; i < array.shape.size(); ++i, ++axis) {
      const Word& word = *axis->word;
      const auto fail = [&](const char* must, int64_t number) {
        refuse(array, "axis " + std::to_string(i) + " must have " + must + std::to_string(number));
      };
      if (word.broadcasts && axis->size == 1) continue;
      const int64_t wanted = word.fixed_size >= 0 ? word.fixed_size : size_of(axis->first);
      if (axis->size != wanted) fail(word.broadcasts ? "size 1 or " : "size ", wanted);
      if (word.divides.empty()) continue;
      const int64_t multiple = size_of(find(word.divides));
      if (axis->size == 0 || multiple % axis->size) fail("a size that divides ", multiple);
    }
  }
}

std::string NamedAxes::label(size_t index) const {
  const Axis& first = axes_[axes_[index].first];
  return std::string(first.word->name) + (first.place < 0 ? "" : "." + std::to_string(first.place));
}

void NamedAxes::refuse(const Added& array, const std::string& why) {
  throw InvalidArgument("the " + std::string(array.name) + " of shape " + describe(array.shape) +
                        " does not fit the axes '" + std::string(array.pattern) + "': " + why);
}

}  // namespace jmo
