#include "trainers/logs/pairs.h"

#include <algorithm>
#include <array>

#include "conventions/metrics.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/decimal.h"

namespace tensorkeep {
namespace {

/// Any word may stand before a number, so what is known of names is forgotten once there are this many.
constexpr std::size_t kMostNamesRemembered = 50'000;
constexpr std::size_t kLongestPairName = 200;

constexpr bool is_letter(char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }
constexpr bool is_word_character(char c) { return is_letter(c) || (c >= '0' && c <= '9') || c == '_'; }

/// Those of "val/AP@0.5". A table is quicker than the comparisons.
constexpr std::array<bool, 256> kNameCharacters = [] {
  std::array<bool, 256> table{};
  for (char c = 0; c < 127; ++c) table[c] = is_word_character(c) || c == '/' || c == '@' || c == '.';
  return table;
}();

/// Zero beyond the end.
char character_at(std::string_view line, std::size_t at) { return at < line.size() ? line[at] : '\0'; }

bool equals_in_any_case(std::string_view spelled, std::string_view word) {
  return spelled.size() == word.size() && starts_with_word_in_any_case(spelled, word);
}

bool ends_with_word_in_any_case(std::string_view line, std::string_view word) {
  if (line.size() < word.size()) return false;
  const std::size_t start = line.size() - word.size();
  return equals_in_any_case(line.substr(start), word) && (start == 0 || !is_letter(line[start - 1]));
}

/// The word in lower case, if it names a split. Otherwise empty.
std::string_view as_split(std::string_view word) {
  static constexpr std::array<std::string_view, 8> kSplits = {"train",      "training", "val",  "valid",
                                                              "validation", "dev",      "eval", "test"};
  const int initial = character_at(word, 0) | 0x20;
  if (initial != 't' && initial != 'v' && initial != 'd' && initial != 'e') return {};
  for (const std::string_view split : kSplits) {
    if (equals_in_any_case(word, split)) return split;
  }
  return {};
}

std::size_t end_of_spaces(std::string_view line, std::size_t at) {
  while (at < line.size() && (line[at] == ' ' || line[at] == '\t' || line[at] == '\r')) ++at;
  return at;
}

std::size_t end_of_digits(std::string_view line, std::size_t at) {
  while (at < line.size() && is_decimal_digit(line[at])) ++at;
  return at;
}

/// A hyphen belongs to a name only before a letter, as in "val-loss".
std::size_t end_of_name(std::string_view line, std::size_t at) {
  for (; at < line.size(); ++at) {
    if (kNameCharacters[static_cast<unsigned char>(line[at])]) continue;
    if (line[at] != '-' || !is_letter(character_at(line, at + 1))) break;
  }
  return at;
}

/// Steps over what may stand between a ":" and its number: "tensor(", "np.float32(", a quote or a bracket.
std::size_t end_of_opening(std::string_view line, std::size_t at) {
  const char first = character_at(line, at);
  if (first == '\'' || first == '"' || first == '[') return at + 1;
  if (!is_letter(first)) return at;
  for (const std::string_view type : {"tensor", "np.float"}) {
    if (!line.substr(at).starts_with(type)) continue;
    const std::size_t end = end_of_digits(line, at + type.size());
    if (character_at(line, end) == '(') return end + 1;
  }
  return at;
}

/// False within a word such as "3rd", a time, a date or a version.
bool number_may_end_at(std::string_view line, std::size_t at) {
  const char next = character_at(line, at);
  if (is_word_character(next)) return false;
  const bool joins_numbers = next == ':' || next == '.' || next == '-';
  return !joins_numbers || !is_decimal_digit(character_at(line, at + 1));
}

std::size_t end_of_exponent(std::string_view line, std::size_t at) {
  if (character_at(line, at) != 'e' && character_at(line, at) != 'E') return at;
  const char sign = character_at(line, at + 1);
  const std::size_t digits = sign == '-' || sign == '+' ? at + 2 : at + 1;
  return is_decimal_digit(character_at(line, digits)) ? end_of_digits(line, digits) : at;
}

/// `start` itself if no number starts there.
std::size_t end_of_number(std::string_view line, std::size_t start) {
  const char sign = character_at(line, start);
  const std::size_t digits = sign == '-' || sign == '+' ? start + 1 : start;
  const std::size_t whole_end = end_of_digits(line, digits);
  const char mark = character_at(line, whole_end);
  const bool has_mark = mark == '.' || (mark == ',' && whole_end > digits);
  if (has_mark && is_decimal_digit(character_at(line, whole_end + 1))) {
    const std::size_t end = end_of_exponent(line, end_of_digits(line, whole_end + 1));
    if (number_may_end_at(line, end)) return end;
  }
  std::size_t end = start;
  if (whole_end > digits) {
    end = end_of_exponent(line, whole_end);
  } else if (const std::string_view word = line.substr(digits, 3);
             equals_in_any_case(word, "nan") || equals_in_any_case(word, "inf")) {
    end = digits + word.size();
  }
  return number_may_end_at(line, end) ? end : start;
}

struct SpelledNumber {
  /// Empty if there is none.
  std::string_view digits;
  /// In the line, after any "%".
  std::size_t end = 0;
  bool is_percent = false;
  bool follows_only_a_space = false;
};

SpelledNumber number_after_name(std::string_view line, std::size_t name_end) {
  SpelledNumber number;
  const bool is_quoted = character_at(line, name_end) == '\'' || character_at(line, name_end) == '"';
  std::size_t start = end_of_spaces(line, is_quoted ? name_end + 1 : name_end);
  if (character_at(line, start) == ':' || character_at(line, start) == '=') {
    start = end_of_spaces(line, end_of_opening(line, end_of_spaces(line, start + 1)));
  } else if (!is_quoted && start > name_end) {
    number.follows_only_a_space = true;
    if (character_at(line, start) == '[') ++start;
  } else {
    return number;
  }
  number.end = end_of_number(line, start);
  number.digits = line.substr(start, number.end - start);
  const std::size_t sign = character_at(line, number.end) == ' ' ? number.end + 1 : number.end;
  if (character_at(line, sign) == '%' && number_may_end_at(line, sign + 1)) {
    number.is_percent = true;
    number.end = sign + 1;
  }
  return number;
}

void add_number(const Field& field, const SpelledNumber& number, LogRow& row) {
  double value = short_decimal(number.digits);
  if (std::isnan(value)) {
    std::optional<double> parsed = parse_double(number.digits);
    // A comma groups thousands in a count, and is the decimal mark in a score.
    if (!parsed) parsed = parse_double(replace_all(number.digits, ",", field.column == Column::kScore ? "." : ""));
    if (!parsed) return;
    value = *parsed;
  }
  row.add(field, number.is_percent ? value / 100 : value);
}

/// The "val" of "loss: 0.3 (val)". Otherwise empty.
std::string_view split_in_brackets(std::string_view after) {
  if (after.starts_with(' ')) after.remove_prefix(1);
  if (!after.starts_with('(')) return {};
  const std::size_t end = end_of_name(after, 1);
  return character_at(after, end) == ')' ? as_split(after.substr(1, end - 1)) : std::string_view();
}

/// Whether the text ends with "best " or "best so far: ".
bool ends_with_best(std::string_view before) {
  const std::size_t size = before.size();
  while (before.ends_with(' ') || before.ends_with(':')) before.remove_suffix(1);
  const int last = character_at(before, before.size() - 1) | 0x20;
  if (before.size() == size || (last != 't' && last != 'r')) return false;
  return ends_with_word_in_any_case(before, "best") || ends_with_word_in_any_case(before, "best so far");
}

}  // namespace

bool starts_with_word_in_any_case(std::string_view line, std::string_view word) {
  if (line.size() < word.size()) return false;
  for (std::size_t i = 0; i < word.size(); ++i) {
    const bool is_its_capital = is_letter(line[i]) && (line[i] | 0x20) == word[i];
    if (line[i] != word[i] && !is_its_capital) return false;
  }
  return true;
}

bool PairReader::read(std::string_view line, std::string_view split, LogRow& row) {
  bool has_quality = false;
  // The "val" of "val loss" and the "global" of "global step" belong to the name that follows.
  std::string_view leading_word;
  for (std::size_t at = 0; at < line.size();) {
    while (at < line.size() && !is_letter(line[at])) ++at;
    if (at == line.size()) break;
    const char before = at > 0 ? line[at - 1] : ' ';
    if (is_word_character(before) || before == '.') {
      ++at;
      continue;
    }
    const std::string_view word = line.substr(at, end_of_name(line, at) - at);
    const std::size_t word_end = at + word.size();
    const bool is_led = !leading_word.empty() && before == ' ' && &leading_word.back() + 2 == word.data();
    const std::size_t name_start = is_led ? at - 1 - leading_word.size() : at;
    at = word_end;

    // "loss (val) = 0.3"
    const std::string_view own_split = split_in_brackets(line.substr(word_end));
    const SpelledNumber number = number_after_name(line, own_split.empty() ? word_end : line.find(')', word_end) + 1);
    if (!number.digits.empty() && word.size() <= kLongestPairName) {
      Name& name = name_spelled(line.substr(name_start, word_end - name_start));
      // With only a space between them, the word must be one that a number is expected after: "step 3", "loss 3" or
      // "val 3.5", but not "train 100 batches".
      const bool is_expected =
          name.column != Column::kScore || name.has_direction || (name.is_only_a_split && !parse_int(number.digits));
      if (is_expected || !number.follows_only_a_space) {
        const Field field =
            field_for(name, line.substr(0, name_start), line.substr(number.end), own_split.empty() ? split : own_split);
        add_number(field, number, row);
        if (field.has_direction || name.is_only_a_split) has_quality = true;
      }
      at = number.end;
    }

    const bool is_shortened = word.ends_with('.');
    const std::string_view named_split = as_split(is_shortened ? word.substr(0, word.size() - 1) : word);
    const bool stands_alone = before != '/' && before != '-' && character_at(line, word_end) != '-';
    if (!named_split.empty() && stands_alone) split = named_split;
    leading_word =
        (!named_split.empty() && !is_shortened) || equals_in_any_case(word, "global") ? word : std::string_view();
  }
  return has_quality;
}

PairReader::Name& PairReader::name_spelled(std::string_view spelled) {
  if (Name* known = names_.find(spelled)) return *known;
  if (names_.size() == kMostNamesRemembered) names_.clear();
  Name name{.joined = replace_all(spelled, " ", "_")};
  name.column = column_of(name.joined);
  if (name.column == Column::kScore && contains(name.joined, "-")) {
    // In "INFO-epoch: 3" the hyphen only separates.
    const std::string last_word = name.joined.substr(name.joined.rfind('-') + 1);
    name.column = column_of(last_word);
    if (name.column != Column::kScore) name.joined = last_word;
  }
  name.has_direction = mode_from_name(name.joined).has_value();
  name.is_only_a_split = !as_split(name.joined).empty();
  name.starts_with_split = !as_split(name.joined.substr(0, name.joined.find_first_of("_/-"))).empty();
  return names_.add(spelled, std::move(name));
}

/// A score's name takes the words around it that tell it from another: "[valid] loss: 0.3" must not take the place of
/// "[train] loss: 0.2", nor "best loss: 0.1" that of either.
Field PairReader::field_for(Name& name, std::string_view before, std::string_view after, std::string_view split) {
  if (name.column != Column::kScore) return {.column = name.column};
  qualified_name_.clear();
  if (ends_with_best(before)) qualified_name_ = "best_";
  if (const std::string_view bracketed = split_in_brackets(after); !bracketed.empty()) split = bracketed;
  if (!split.empty() && !name.starts_with_split) qualified_name_.append(split).append("_");
  if (!qualified_name_.empty()) return sink_.field(qualified_name_.append(name.joined));
  if (!name.field) name.field = sink_.field(name.joined);
  return *name.field;
}

void drop_contradictions(LogRow& row, LogSink& sink) {
  std::vector<MetricId> contradicted;
  for (auto score = row.scores.begin(); score != row.scores.end(); ++score) {
    const auto first = std::ranges::find(row.scores.begin(), score, score->metric, &LogRow::Score::metric);
    if (first->value == score->value || (std::isnan(first->value) && std::isnan(score->value))) continue;
    contradicted.push_back(score->metric);
    if (sink.doubts().contains(score->metric)) continue;
    sink.doubt(score->metric, text("line {} gives {} twice, as {} and as {}", row.line,
                                   quote(sink.name_of(score->metric)), first->value, score->value));
  }
  for (const MetricId metric : contradicted)
    std::erase_if(row.scores, [&](const LogRow::Score& score) { return score.metric == metric; });
}

}  // namespace tensorkeep
