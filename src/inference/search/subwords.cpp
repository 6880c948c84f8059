#include "inference/search/subwords.h"

#include <algorithm>
#include <utility>

#include "containers/json.h"
#include "inference/search/unicode.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr int kReservedIds = 2;

bool starts_alphanumeric(std::string_view run) { return is_alphanumeric(characters_of(run.substr(0, 4))[0]); }

/// A lone space between two words is left out, and comes back between any two.
std::vector<std::string> runs_in_text(std::string_view sentence) {
  std::vector<std::string> runs;
  for (const std::string_view character : characters_of(sentence)) {
    if (runs.empty() || is_alphanumeric(character) != starts_alphanumeric(runs.back())) {
      if (runs.size() > 1 && runs.back() == " ") runs.pop_back();
      runs.emplace_back();
    }
    runs.back() += character;
  }
  return runs;
}

/// An escape that is not one stays as it is.
std::string unescaped(std::string_view run) {
  std::string plain;
  while (!run.empty()) {
    const std::size_t digits_end = std::min(run.find_first_not_of("0123456789", 1), run.size());
    std::size_t taken = 1;
    if (run.starts_with("\\u") || run.starts_with("\\\\")) {
      plain += run[1] == 'u' ? '_' : '\\';
      taken = 2;
    } else if (run[0] == '\\' && digits_end > 1 && run.substr(digits_end).starts_with(';')) {
      plain += character_of(parse_int(run.substr(1, digits_end - 1)).value_or(-1)).value_or("〓");
      taken = digits_end + 1;
    } else {
      plain += run[0];
    }
    run.remove_prefix(taken);
  }
  return plain;
}

}  // namespace

std::optional<std::vector<std::string>> Subwords::listed_in(const std::vector<std::string>& lines) {
  std::vector<std::string> names;
  for (const std::string& line : lines) {
    const std::string_view quoted = trim(line);
    if (quoted.empty()) continue;
    if (quoted.size() < 2 || !contains("'\"", quoted.substr(0, 1)) || quoted.back() != quoted.front())
      return std::nullopt;
    names.emplace_back(quoted.substr(1, quoted.size() - 2));
  }
  const auto ends_run = [](const std::string& name) { return name.ends_with('_'); };
  if (names.size() <= kReservedIds || !names[0].starts_with("<pad>") || !names[1].starts_with("<EOS>") ||
      std::ranges::none_of(names, ends_run))
    return std::nullopt;
  return names;
}

Subwords::Subwords(std::vector<std::string> names) : names_(std::move(names)) {
  for (const char letter : std::string_view("\\_u;0123456789")) alphabet_.emplace(1, letter);
  for (int id = 0; id < std::ssize(names_); ++id) {
    ids_[names_[id]] = id;
    longest_ = std::max(longest_, names_[id].size());
    for (const std::string_view character : characters_of(names_[id])) alphabet_.emplace(character);
  }
}

std::string Subwords::escaped(std::string_view run) const {
  const std::string marked = replace_all(replace_all(run, "\\", "\\\\"), "_", "\\u");
  std::string spelled;
  for (const std::string_view character : characters_of(marked)) {
    const bool is_known = character != "\n" && alphabet_.contains(std::string(character));
    spelled += is_known ? std::string(character) : text("\\{};", code_point(character));
  }
  return spelled + "_";
}

std::vector<int> Subwords::encode(std::string_view sentence, bool /*framed*/) const {
  if (!is_utf8(sentence)) fail("the text is not UTF-8");
  std::vector<int> ids;
  for (const std::string& run : runs_in_text(sentence)) {
    const std::string spelled = escaped(run);
    for (std::string_view rest = spelled; !rest.empty();) {
      std::size_t length = std::min(rest.size(), longest_);
      while (length > 0 && !ids_.contains(std::string(rest.substr(0, length)))) --length;
      if (length == 0) fail("the vocabulary cannot spell {}", quote(run));
      ids.push_back(ids_.at(std::string(rest.substr(0, length))));
      rest.remove_prefix(length);
    }
  }
  return ids;
}

std::string Subwords::decode(std::span<const int> ids) const {
  std::string joined;
  for (const int id : ids) {
    if (id < 0 || std::cmp_greater_equal(id, names_.size()))
      fail<MismatchError>("there is no token {} among {}", id, names_.size());
    if (id >= kReservedIds) joined += names_[id];
  }
  std::string sentence;
  bool follows_word = false;
  for (const std::string_view part : split(joined, '_')) {
    if (part.empty()) continue;
    const std::string run = unescaped(part);
    const bool is_word = starts_alphanumeric(run);
    if (std::exchange(follows_word, is_word) && is_word) sentence += ' ';
    sentence += run;
  }
  return sentence;
}

}  // namespace tensorkeep
