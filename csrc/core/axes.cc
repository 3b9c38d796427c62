#include "csrc/core/axes.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include "csrc/core/error.h"

namespace jmo {
namespace {

[[noreturn]] void refuse(const Patterned& array, const std::string& why) {
  throw InvalidArgument("the " + std::string(array.name) + " of shape " + describe(array.shape) +
                        " does not fit the axes '" + std::string(array.pattern) + "': " + why);
}

// One word of a pattern. For a group, `axis` describes each of its axes.
struct Word {
  Axis axis;
  bool is_group = false;
};

Word parse_word(std::string_view text) {
  Word word;
  Axis& axis = word.axis;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, axis.fixed_size).ptr == end) return word;
  word.is_group = text[0] == '*';
  const size_t suffix = std::min(text.find_first_of("?=/"), text.size());
  axis.name = text.substr(word.is_group, suffix - word.is_group);
  text.remove_prefix(suffix);
  axis.broadcasts = text == "?";
  axis.fixed_size = text == "=1" ? 1 : -1;
  if (text.substr(0, 1) == "/") axis.divides = text.substr(1);
  return word;
}

std::vector<Word> parse(std::string_view pattern) {
  std::vector<Word> words;
  while (!pattern.empty()) {
    const size_t length = std::min(pattern.find(' '), pattern.size());
    if (length) words.push_back(parse_word(pattern.substr(0, length)));
    pattern.remove_prefix(std::min(length + 1, pattern.size()));
  }
  return words;
}

// The groups whose axes are known so far.
class Groups {
 public:
  // A group that is new takes all the axes that the pattern's other words leave.
  Axes expand(const Patterned& array) {
    const std::vector<Word> words = parse(array.pattern);
    size_t known = 0;
    const Word* fresh = nullptr;
    for (const Word& word : words) {
      const Axes* group = word.is_group ? find(word.axis.name) : nullptr;
      known += group ? group->size() : !word.is_group;
      if (!word.is_group || group) continue;
      if (fresh) refuse(array, "two of its groups are new, so their ranks are ambiguous");
      fresh = &word;
    }
    const size_t rank = array.shape.size();
    if (fresh ? rank < known : rank != known) {
      refuse(array,
             "its rank must be " + std::string(fresh ? "at least " : "") + std::to_string(known));
    }
    if (fresh) {
      Axes& group = groups_.emplace_back(fresh->axis.name, Axes()).second;
      for (size_t place = 0; place < rank - known; ++place) {
        group.push_back({fresh->axis.name, static_cast<int>(place)});
      }
    }
    Axes axes;
    axes.reserve(rank);
    for (const Word& word : words) {
      if (!word.is_group) {
        axes.push_back(word.axis);
        continue;
      }
      for (const Axis& member : *find(word.axis.name)) {
        axes.push_back(word.axis);
        axes.back().name = member.name;
        axes.back().place = member.place;
      }
    }
    return axes;
  }

  void add_parts_of(const Axes& main, const Shape& along) {
    int64_t previous = -1;
    for (int64_t axis : along) {
      if (axis <= std::exchange(previous, axis) || axis >= static_cast<int64_t>(main.size())) {
        throw InvalidArgument("axes must ascend without repeats and lie within the input's rank");
      }
    }
    const auto first = along.empty() ? main.end() : main.begin() + along.front();
    Axes kept = main;
    for (size_t i = along.size(); i-- > 0;) kept.erase(kept.begin() + along[i]);
    groups_.emplace_back("kept", std::move(kept));
    groups_.emplace_back("outer", Axes(main.begin(), first));
    groups_.emplace_back("inner", Axes(first, main.end()));
  }

 private:
  const Axes* find(std::string_view name) const {
    for (const auto& [known, axes] : groups_) {
      if (known == name) return &axes;
    }
    return nullptr;
  }

  std::vector<std::pair<std::string_view, Axes>> groups_;
};

// A name's size is that of the first axis that has the name, and neither broadcasts nor is fixed.
std::optional<int64_t> size_of(const Axis& wanted, const std::vector<Patterned>& arrays,
                               const std::vector<Axes>& axes) {
  for (size_t i = 0; i < arrays.size(); ++i) {
    for (size_t j = 0; j < axes[i].size(); ++j) {
      const Axis& axis = axes[i][j];
      if (axis.same_as(wanted) && !axis.broadcasts && axis.fixed_size < 0) {
        return arrays[i].shape[j];
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::string describe(const Shape& shape) {
  std::string sizes;
  for (int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return "(" + sizes + ")";
}

std::string Axis::label() const {
  return place < 0 ? std::string(name) : std::string(name) + "." + std::to_string(place);
}

std::vector<Axes> name_axes(const std::vector<Patterned>& arrays, const Shape& along) {
  Groups groups;
  std::vector<Axes> axes;
  axes.reserve(arrays.size());
  for (const Patterned& array : arrays) {
    axes.push_back(groups.expand(array));
    if (axes.size() == 1) groups.add_parts_of(axes[0], along);
  }
  return axes;
}

void check_sizes(const std::vector<Patterned>& arrays, const std::vector<Axes>& axes) {
  for (size_t i = 0; i < arrays.size(); ++i) {
    for (size_t j = 0; j < axes[i].size(); ++j) {
      const Axis& axis = axes[i][j];
      const int64_t size = arrays[i].shape[j];
      const auto fail = [&](const char* must, int64_t number) {
        refuse(arrays[i], "axis " + std::to_string(j) + must + std::to_string(number));
      };
      if (axis.broadcasts && size == 1) continue;
      const int64_t wanted =
          axis.fixed_size >= 0 ? axis.fixed_size : size_of(axis, arrays, axes).value_or(1);
      if (size != wanted)
        fail(axis.broadcasts ? " must have size 1 or " : " must have size ", wanted);
      if (axis.divides.empty()) continue;
      const int64_t multiple = size_of({axis.divides}, arrays, axes).value_or(1);
      if (size == 0 || multiple % size) fail(" must have a size that divides ", multiple);
    }
  }
}

}  // namespace jmo
