#include "containers/yaml.h"

#include <algorithm>
#include <utility>

#include "containers/json.h"
#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

Value yaml_scalar(std::string_view spelled) {
  const bool is_quoted = spelled.size() >= 2 && spelled.front() == spelled.back();
  if (is_quoted && spelled.front() == '\'') return replace_all(spelled.substr(1, spelled.size() - 2), "''", "'");
  if ((is_quoted && spelled.front() == '"') || spelled.starts_with('[') || spelled == "{}") {
    try {
      return parse_json(spelled);
    } catch (const Error&) {
      return std::string(spelled);
    }
  }
  if (spelled == "null" || spelled == "~") return {};
  if (spelled == "true" || spelled == "false") return spelled == "true";
  if (const auto whole = parse_int(spelled)) return *whole;
  // "nan" and "inf" are words.
  if (const auto number = parse_double(spelled); number && contains(spelled, ".")) return *number;
  return std::string(spelled);
}

class YamlReader {
 public:
  explicit YamlReader(std::string_view content) {
    if (std::cmp_greater(std::ranges::count(content, '\n'), limits::kValues))
      fail("it has more than the limit of {} lines", limits::kValues);
    for (const std::string_view line : split(content, '\n')) {
      const std::string_view rest = trim(line);
      if (!rest.empty() && !rest.starts_with('#') && rest != "---")
        lines_.push_back({line.find_first_not_of(' '), rest});
    }
  }

  /// The value that starts at the next line.
  Value read(int depth) {
    if (depth > limits::kNesting) fail("it is nested deeper than the limit of {}", limits::kNesting);
    if (next_ == lines_.size()) return {};
    const auto [indent, rest] = lines_[next_];
    if (is_item(rest)) return read_list(indent, depth);
    if (key_end(rest) != std::string_view::npos) return read_map(indent, depth);
    ++next_;
    return yaml_scalar(rest);
  }

 private:
  struct Line {
    std::size_t indent;
    std::string_view rest;
  };

  static bool is_item(std::string_view rest) { return rest == "-" || rest.starts_with("- "); }

  static std::size_t key_end(std::string_view rest) {
    const bool is_quoted = rest.starts_with('\'') || rest.starts_with('"');
    const std::size_t from = is_quoted ? rest.find(rest[0], 1) : 0;
    const std::size_t colon = rest.find(": ", from);
    return colon == std::string_view::npos && rest.ends_with(':') ? rest.size() - 1 : colon;
  }

  /// Passes over what is left of the last entry, and says whether another follows.
  bool has_line_at(std::size_t indent) {
    while (next_ < lines_.size() && lines_[next_].indent > indent) ++next_;
    return next_ < lines_.size() && lines_[next_].indent == indent;
  }

  Value read_list(std::size_t indent, int depth) {
    Value list = Value::list();
    while (has_line_at(indent) && is_item(lines_[next_].rest)) {
      lines_[next_] = {indent + 2, trim(lines_[next_].rest.substr(1))};
      list.push_back(read(depth + 1));
    }
    return list;
  }

  Value read_map(std::size_t indent, int depth) {
    Value map = Value::map();
    while (has_line_at(indent)) {
      const std::string_view rest = lines_[next_++].rest;
      const std::size_t colon = key_end(rest);
      if (colon == std::string_view::npos) continue;
      const std::string_view value = trim(rest.substr(colon + 1));
      // A list may stand as far left as its key.
      const bool has_block =
          value.empty() && next_ < lines_.size() &&
          (lines_[next_].indent > indent || (lines_[next_].indent == indent && is_item(lines_[next_].rest)));
      map.add(std::string(rest.substr(0, colon)), has_block ? read(depth + 1) : yaml_scalar(value));
    }
    return map;
  }

  std::vector<Line> lines_;
  std::size_t next_ = 0;
};

}  // namespace

Value parse_dumped_yaml(std::string_view content) { return YamlReader(content).read(0); }

}  // namespace tensorkeep
