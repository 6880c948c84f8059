#include "trainers/logs/pairs.h"

#include <algorithm>
#include <set>

#include "conventions/metrics.h"
#include "core/pattern.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr char kWholeNumberMark = '\1';
constexpr char kFractionMark = '\2';

bool is_digit_at(std::string_view line, std::size_t at) {
  return at < line.size() && line[at] >= '0' && line[at] <= '9';
}

bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

std::size_t end_of_digits(std::string_view line, std::size_t at) {
  while (is_digit_at(line, at)) ++at;
  return at;
}

/// Steps over the ".5e-3" of "1.5e-3".
std::size_t end_of_fraction(std::string_view line, std::size_t at) {
  if (is_digit_at(line, at + 1) && line[at] == '.') at = end_of_digits(line, at + 1);
  if (at + 1 >= line.size() || (line[at] != 'e' && line[at] != 'E')) return at;
  const bool has_sign = line[at + 1] == '-' || line[at + 1] == '+';
  const std::size_t exponent = has_sign ? at + 2 : at + 1;
  return is_digit_at(line, exponent) ? end_of_digits(line, exponent) : at;
}

/// A score's name with the words around it that tell it from another: "[valid] loss: 0.3" must not take the place of
/// "[train] loss: 0.2", nor "best loss: 0.1" that of either.
std::string qualified(std::string name, std::string_view before, std::string_view after, std::string_view split) {
  static const Pattern kSplitWord(R"((?i)(?<![\w/.-])(train|training|val|valid|validation|dev|eval|test)(?![\w/.-]))");
  static const Pattern kSplitAfter(R"((?i) ?\((train|training|val|valid|validation|dev|eval|test)\))");
  static const Pattern kSplitFirst(R"((?i)(train|training|val|valid|validation|dev|eval|test)([_/-]|$))");
  static const Pattern kBest(R"((?i)(?<![a-z])best(?: so far)?[ :]+$)");
  if (!kSplitFirst.match(name)) {
    if (const auto word = kSplitAfter.match(after)) {
      split = (*word)[1];
    } else if (const auto words = kSplitWord.find_all(before); !words.empty()) {
      split = words.back()[1];
    }
    if (!split.empty()) name = text("{}_{}", lower(split), name);
  }
  return kBest.search(before) ? "best_" + name : name;
}

/// With only a space between them, a word names a number if a score is expected after it: "loss 3", or "val 3.5".
/// In "train 100 batches" it does not.
bool expects_score(std::string_view word, std::string_view number) {
  if (mode_from_name(word)) return true;
  return is_only_a_split(word) && !parse_int(number);
}

}  // namespace

std::vector<Pair> find_pairs(std::string_view line, std::string_view split) {
  static const Pattern kPair(
      R"re((?ix) (?<![\w.]) ((?:(?:train|training|val|valid|validation|dev|eval|test|global)\ )? [a-z](?:[\w/@.]|-(?=[a-z]))*?)
           (?: ['"]?\s*[:=]\s*(?:tensor\(|np\.float\d+\(|['"\[])?\s* | (\s+\[?) )
           ([-+]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[-+]?\d+)?|nan|[-+]?inf) (\ ?%)? (?!\w|[:.-]\d))re");
  std::vector<Pair> pairs;
  for (const auto& found : kPair.find_all(line)) {
    Pair pair{.name = replace_all(found[1], " ", "_"),
              .spelled_name = found[1],
              .number = found[3],
              .is_percent = !found[4].empty()};
    // In "INFO-epoch: 3" the hyphen only separates.
    const std::string last_word = pair.name.substr(pair.name.rfind('-') + 1);
    if (column_of(pair.name) == Column::kScore && column_of(last_word) != Column::kScore) pair.name = last_word;
    if (column_of(pair.name) == Column::kScore) {
      const bool only_a_space = !found[2].empty();
      if (only_a_space && !expects_score(pair.name, pair.number)) continue;
      const std::size_t start = found[0].data() - line.data();
      pair.name = qualified(pair.name, line.substr(0, start), line.substr(start + found[0].size()), split);
    }
    pairs.push_back(std::move(pair));
  }
  return pairs;
}

void add_pair(const Field& field, std::string_view number, bool is_percent, LogRow& row) {
  std::optional<double> value = parse_double(number);
  // A comma groups thousands in a count, and is the decimal mark in a score.
  if (!value) value = parse_double(replace_all(number, ",", field.column == Column::kScore ? "." : ""));
  if (value) row.add(field, is_percent ? *value / 100 : *value);
}

void drop_contradictions(LogRow& row, LogSink& sink) {
  std::map<MetricId, double> first_values;
  std::set<MetricId> contradicted;
  for (const auto& [metric, value] : row.scores) {
    const double first = first_values.emplace(metric, value).first->second;
    if (first == value || (std::isnan(first) && std::isnan(value))) continue;
    contradicted.insert(metric);
    sink.doubt(metric,
               text("line {} gives {} twice, as {} and as {}", row.line, quote(sink.name_of(metric)), first, value));
  }
  std::erase_if(row.scores, [&](const LogRow::Score& score) { return contradicted.contains(score.metric); });
}

void LineShape::read(std::string_view line) {
  outline_.resize(line.size());
  numbers_.clear();
  char* out = outline_.data();
  bool in_word = false;
  for (std::size_t at = 0; at < line.size();) {
    const char c = line[at];
    const std::size_t digits = c == '-' ? at + 1 : at;
    if (in_word || !is_digit_at(line, digits)) {
      // A mark in the line itself must not pass for a number.
      *out++ = c == kWholeNumberMark || c == kFractionMark ? '\0' : c;
      in_word = is_word_character(c);
      ++at;
      continue;
    }
    const std::size_t whole_end = end_of_digits(line, digits);
    const std::size_t end = end_of_fraction(line, whole_end);
    *out++ = end == whole_end ? kWholeNumberMark : kFractionMark;
    numbers_.push_back(line.substr(at, end - at));
    in_word = true;
    at = end;
  }
  outline_.resize(out - outline_.data());
}

PairPlan::PairPlan(std::string_view line, const LineShape& shape, std::string_view split, LogSink& sink) {
  std::set<MetricId> metrics;
  for (const Pair& pair : find_pairs(line, split)) {
    const Field field = sink.field(pair.name);
    slots_.push_back({.field = field,
                      .start = position_of(pair.number.data(), line, shape),
                      .end = position_of(pair.number.data() + pair.number.size(), line, shape),
                      .is_percent = pair.is_percent});
    if (field.has_direction) has_quality_ = true;
    if (field.column == Column::kScore && !metrics.insert(field.metric).second) repeats_a_name_ = true;

    const char* name_end = pair.spelled_name.data() + pair.spelled_name.size();
    for (std::size_t i = 0; i < shape.numbers().size(); ++i) {
      const std::string_view number = shape.numbers()[i];
      if (number.data() >= pair.spelled_name.data() && number.data() < name_end)
        numbers_in_names_.emplace_back(i, number);
    }
  }
}

bool PairPlan::fits(const LineShape& shape) const {
  return std::ranges::all_of(numbers_in_names_,
                             [&](const auto& number) { return shape.numbers()[number.first] == number.second; });
}

void PairPlan::read(std::string_view line, const LineShape& shape, LogRow& row) const {
  for (const Slot& slot : slots_) {
    const std::size_t start = offset_of(slot.start, line, shape);
    const std::size_t end = offset_of(slot.end, line, shape);
    if (start < end) add_pair(slot.field, line.substr(start, end - start), slot.is_percent, row);
  }
}

PairPlan::Position PairPlan::position_of(const char* at, std::string_view line, const LineShape& shape) {
  Position position{.bytes_after = static_cast<std::size_t>(at - line.data())};
  for (const std::string_view number : shape.numbers()) {
    const char* end = number.data() + number.size();
    if (end > at) break;
    ++position.numbers_before;
    position.bytes_after = at - end;
  }
  return position;
}

std::size_t PairPlan::offset_of(const Position& position, std::string_view line, const LineShape& shape) {
  std::size_t offset = position.bytes_after;
  if (position.numbers_before > 0) {
    const std::string_view before = shape.numbers()[position.numbers_before - 1];
    offset += before.data() + before.size() - line.data();
  }
  return std::min(offset, line.size());
}

}  // namespace tensorkeep
