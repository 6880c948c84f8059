#include <cmath>

#include "conventions/metrics.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/facts/ranking.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kLongestTextLine = 8192;

std::string without_colours(std::string_view line) {
  static const Pattern kColour(R"(\x1b\[[\d;]*m)");
  std::string plain;
  while (const auto colour = kColour.search(line)) {
    const std::size_t start = (*colour)[0].data() - line.data();
    plain += line.substr(0, start);
    line.remove_prefix(start + (*colour)[0].size());
  }
  return plain.append(line);
}

/// Follows headings such as "Validation", which say what the scores on the lines below them are of.
class Sections {
 public:
  explicit Sections(const std::vector<std::string>& lines)
      : recur_(std::ranges::count_if(lines, [](const std::string& line) { return !held_out(line).empty(); }) > 1) {}

  void end() { split_.clear(); }

  /// Returns whether the line is a heading.
  bool start(std::string_view line) {
    static const Pattern kTraining(R"((?i)\W*train(ing)?( (results?|phase|set|metrics))?\W*$)");
    std::string split = held_out(line);
    if (split.empty() && !kTraining.match(line)) return false;
    split_ = std::move(split);
    place_.reset();
    return true;
  }

  void read(std::string_view line, LogRecord& record) {
    const LogRecord blank = record;
    read_pairs(line, record);
    if (split_.empty()) return;
    if (record.is_placed()) {
      // A heading is for one step, unless it is the only one: that may stand over a whole list.
      const Place place{record.epoch, record.step};
      if (!recur_ || place_.value_or(place) != place) return end();
      place_ = place;
    }
    record = blank;
    read_pairs(text("[{}] {}", split_, line), record);
  }

 private:
  using Place = std::pair<std::optional<std::int64_t>, std::optional<std::int64_t>>;

  static std::string held_out(std::string_view line) {
    static const Pattern kHeldOut(
        R"((?i)\W*(?|(val|valid|validation|dev)|(eval)(?:uation)?|(test)(?:ing)?)(?: (?:results?|phase|set|metrics))?\W*$)");
    const auto found = line.size() < 200 ? kHeldOut.match(line) : std::nullopt;
    return found ? lower((*found)[1]) : "";
  }

  bool recur_;
  std::string split_;
  std::optional<Place> place_;
};

/// A score's name with the words around it that tell it from another: "[valid] loss: 0.3" must not take the place of
/// "[train] loss: 0.2", nor "best loss: 0.1" that of either.
std::string qualified(std::string name, std::string_view before, std::string_view after) {
  static const Pattern kSplitWord(R"((?i)(?<![\w/.-])(train|training|val|valid|validation|dev|eval|test)(?![\w/.-]))");
  static const Pattern kSplitAfter(R"((?i) ?\((train|training|val|valid|validation|dev|eval|test)\))");
  static const Pattern kSplitFirst(R"((?i)(train|training|val|valid|validation|dev|eval|test)([_/-]|$))");
  static const Pattern kBest(R"((?i)(?<![a-z])best(?: so far)?[ :]+$)");
  if (!kSplitFirst.match(name)) {
    const auto words = kSplitWord.find_all(before);
    const auto word = kSplitAfter.match(after);
    if (word || !words.empty()) name = text("{}_{}", lower((word ? *word : words.back())[1]), name);
  }
  return kBest.search(before) ? "best_" + name : name;
}

}  // namespace

void read_pairs(std::string_view line, LogRecord& record) {
  static const Pattern kPair(
      R"re((?ix) (?<![\w.]) ((?:(?:train|training|val|valid|validation|dev|eval|test|global)\ )? [a-z](?:[\w/@.]|-(?=[a-z]))*?)
           (?: ['"]?\s*[:=]\s*(?:tensor\(|np\.float\d+\(|['"\[])?\s* | (\s+\[?) )
           ([-+]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[-+]?\d+)?|nan|[-+]?inf) (\ ?%)? (?!\w|[:.-]\d))re");
  Metrics on_this_line;
  for (const auto& pair : kPair.find_all(line)) {
    std::string name = replace_all(pair[1], " ", "_");
    // In "INFO-epoch: 3" the hyphen only separates.
    if (std::string last = name.substr(name.rfind('-') + 1);
        column_of(name) == Column::kScore && column_of(last) != Column::kScore)
      name = std::move(last);
    const bool is_score = column_of(name) == Column::kScore;
    // With only a space between them, the word must be one that a number is expected after.
    if (!pair[2].empty() && is_score && !mode_from_name(name)) continue;
    const std::size_t start = pair[0].data() - line.data();
    if (is_score) name = qualified(name, line.substr(0, start), line.substr(start + pair[0].size()));
    // A comma groups thousands in a count, and is the decimal mark in a score.
    const auto number = parse_double(replace_all(pair[3], ",", is_score ? "." : ""));
    if (!number) continue;
    const double value = pair[4].empty() ? *number : *number / 100;
    record.add(name, value);
    const double first = on_this_line.emplace(name, value).first->second;
    if (is_score && first != value && !(std::isnan(first) && std::isnan(value)))
      record.doubts[name] = text("line {} gives {} twice, as {} and as {}", record.line, quote(name), first, value);
  }
  for (const auto& doubt : record.doubts) record.metrics.erase(doubt.first);
}

void read_console_lines(const std::vector<std::string>& lines, Log& log) {
  static const Pattern kEpochHeading(R"((?i)\W*epoch\W{1,3}(\d+)(\s*(/|of)\s*\d+)?\W*$)");
  static const Pattern kAthenaLine(
      R"(epoch: \d+\s+loss: [\d.]+\s+(\w*Accuracy|AverageLoss): |global_steps: \d+\s+learning_rate)");
  static const Pattern kSaving(R"(saving model in\s*:\s*(\S+))");
  std::optional<std::int64_t> heading;
  Sections sections(lines);
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const std::string plain = without_colours(lines[i]);
    const std::string_view line = trim(plain);
    LogRecord record{.line = i + 1};
    const bool like_json = line.starts_with("{\"");
    // A writer that is killed leaves half an object, and perhaps half a number.
    if (like_json && (!contains(line, "}") || line.rfind("{\"") > line.rfind('}'))) continue;
    const auto object = like_json ? as_json(line) : std::nullopt;
    if (object) {
      read_json_record(*object, record);
    } else if (line.size() > kLongestTextLine || sections.start(line)) {
      continue;
    } else if (const auto epoch = kEpochHeading.match(line)) {
      heading = parse_int((*epoch)[1]);
      sections.end();
    } else if (const auto saving = kSaving.search(line); saving && !log.records.empty()) {
      log.records.back().saved_in = base_name(folder_of((*saving)[1]));
    } else {
      sections.read(line, record);
      log.from_athena = log.from_athena || (record.is_placed() && kAthenaLine.search(line));
      // Keras prints "Epoch 3/10", and the scores on a line of their own.
      const auto is_quality = [](const auto& score) { return mode_from_name(score.first).has_value(); };
      const bool has_score =
          std::ranges::any_of(record.metrics, is_quality) || std::ranges::any_of(record.doubts, is_quality);
      if (!record.is_placed() && has_score && !contains(lower(line), "test")) record.epoch = heading;
    }
    // An object whose scores are all null still shows which epochs there are.
    if (record.is_placed() && (object || record.has_scores())) log.records.push_back(std::move(record));
  }
  if (std::ranges::none_of(log.records, &LogRecord::has_scores)) log.records.clear();
}

}  // namespace tensorkeep
