// Rows from what a training printed.

#include <algorithm>
#include <cctype>
#include <set>
#include <utility>

#include "conventions/metrics.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/pairs.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kLongestTextLine = 8192;
constexpr std::size_t kLongestHeading = 200;

/// Takes out colours, such as "\x1b[1;32m". The result views `line` or `storage`.
std::string_view without_colours(std::string_view line, std::string& storage) {
  constexpr std::string_view kOpening = "\x1b[";
  std::size_t start = line.find(kOpening);
  if (start == std::string_view::npos) return line;
  storage.clear();
  for (; start != std::string_view::npos; start = line.find(kOpening)) {
    const std::size_t end = std::min(line.find_first_not_of("0123456789;", start + kOpening.size()), line.size());
    const bool is_colour = end < line.size() && line[end] == 'm';
    storage.append(line.substr(0, is_colour ? start : end));
    line.remove_prefix(is_colour ? end + 1 : end);
  }
  return storage.append(line);
}

/// "val" for a heading such as "== Val results ==". Empty for any other line.
std::string held_out_heading(std::string_view line) {
  static const Pattern kHeldOut(
      R"((?i)\W*(?|(val|valid|validation|dev)|(eval)(?:uation)?|(test)(?:ing)?)(?: (?:results?|phase|set|metrics))?\W*$)");
  if (line.size() > kLongestHeading) return "";
  const auto found = kHeldOut.match(line);
  return found ? lower((*found)[1]) : "";
}

/// The line from its first letter or digit on.
std::string_view without_decoration(std::string_view line) {
  while (!line.empty() && !std::isalnum(static_cast<unsigned char>(line.front()))) line.remove_prefix(1);
  return line;
}

/// A quick test, which spares most lines the patterns.
bool may_be_section_heading(std::string_view line) {
  const std::string_view words = without_decoration(line);
  const auto starts_line = [&](std::string_view word) { return starts_with_word_in_any_case(words, word); };
  return starts_line("train") || starts_line("val") || starts_line("dev") || starts_line("eval") || starts_line("test");
}

/// A looser test than reading the line: it has a held-out split, the name of a score, and a decimal number.
bool seems_to_give_held_out_score(const std::string& line) {
  static const Pattern kSplit(R"((?i)(?<![a-z])(val|valid|validation|dev|test)(?![a-z]))");
  static const Pattern kScore(R"((?i)(?<![a-z])(loss|acc|accuracy|wer|bleu|ppl)(?![a-z]).*\d\.\d)");
  return line.size() <= kLongestTextLine && kSplit.search(line) && kScore.search(line);
}

class ConsoleReader final : public LineReader {
 public:
  ConsoleReader(const Sample& sample, LogSink& sink) : sink_(sink), pairs_(sink) {
    const auto is_heading = [&](const std::string& line) {
      return !held_out_heading(without_colours(line, plain_line_)).empty();
    };
    sections_recur_ = std::ranges::count_if(sample, is_heading) > 1;
    tests_recur_ =
        std::ranges::count_if(sample, [](const std::string& line) { return split_before_scores(line) == "test"; }) > 1;
    if (std::ranges::count_if(sample, seems_to_give_held_out_score) > 2)
      first_likely_line_ = std::ranges::find_if(sample, seems_to_give_held_out_score) - sample.begin() + 1;
  }

  void read(std::string_view raw_line, std::size_t number) override {
    const std::string_view line = trim(without_colours(raw_line, plain_line_));
    row_.start(number);
    if (line.starts_with("{\"")) {
      if (read_json_line(line, sink_, row_)) {
        // An object whose scores are all null still shows which epochs there are.
        if (row_.is_placed()) sink_.add(row_);
        first_likely_line_.reset();
        return;
      }
      // A writer that is killed leaves half an object, and perhaps half a number.
      if (!contains(line, "}") || line.rfind("{\"") > line.rfind('}')) return;
    }
    if (line.empty() || line.size() > kLongestTextLine) return;
    if (read_save_notice(line)) return;
    const bool has_quality = pairs_.read(line, split_, row_);
    if (row_.scores.empty() && (read_section_heading(line) || read_epoch_heading(line))) return;
    if (!split_.empty() && row_.is_placed() && !section_goes_on()) {
      split_.clear();
      row_.start(number);
      pairs_.read(line, split_, row_);
    }
    if (row_.is_placed()) {
      last_epoch_ = row_.epoch;
      has_placed_line_ = true;
      given_.clear();
      split_of_batches_.clear();
    } else if (has_quality) {
      place_by_lines_before(line, number);
    }
    if (!row_.is_placed() || row_.scores.empty()) return;
    drop_contradictions(row_, sink_);
    if (!heading_epoch_) std::ranges::transform(row_.scores, std::back_inserter(given_), &LogRow::Score::metric);
    if (first_likely_line_ && has_held_out_score()) first_likely_line_.reset();
    sink_.add(row_);
  }

  void finish() override {
    if (first_likely_line_ && sink_.doubts().empty()) {
      sink_.doubt(
          sink_.field("val").metric,
          text("line {} seems to give a validation score, but not in a form that is read", *first_likely_line_));
    }
    // If the first comes before any epoch, and the last epoch has none, each may be of the epoch after it.
    for (const auto& [metric, line] : before_first_epoch_) {
      if (!last_epoch_ || heading_epoch_ || !placed_by_epoch_before_.contains(metric) ||
          std::ranges::count(given_, metric) > 0)
        continue;
      sink_.doubt(metric, text("line {} gives {} before any epoch, so it is not clear whose each is", line,
                               quote(sink_.name_of(metric))));
    }
  }

 private:
  using Place = std::pair<std::optional<std::int64_t>, std::optional<std::int64_t>>;

  bool has_held_out_score() const {
    return std::ranges::any_of(row_.scores,
                               [&](const LogRow::Score& one) { return is_held_out(sink_.name_of(one.metric)); });
  }

  /// A test after the last epoch is not that epoch's score.
  static bool mentions_test(std::string_view line) {
    return contains(line, "test") || contains(line, "Test") || contains(line, "TEST");
  }

  /// "Best val_acc: 0.95" is some earlier epoch's. "val_acc: 0.91 (best 0.95)" is not.
  static bool is_about_the_best(std::string_view line) {
    static const Pattern kBeforeAnyScore(R"((?i)(?:(?![a-z]\W+\d*\.\d).)*best)");
    return (contains(line, "est") || contains(line, "BEST")) && kBeforeAnyScore.match(line);
  }

  /// "val_loss: 0.1" or "Test set: loss 0.1" on a line of its own follows the epoch that it is of.
  void place_by_lines_before(std::string_view line, std::size_t number) {
    if ((mentions_test(line) && !tests_recur_) || is_about_the_best(line)) return;
    static const Pattern kBatchCount(R"([^:]*:\s*\[\s*\d+\s*/\s*\d+\])");
    std::string split = split_before_scores(line);
    // "Test: [ 1/10] Acc@1 71.0" is one batch, and the line after the last has the result.
    if (!split.empty() && kBatchCount.match(line)) {
      split_of_batches_ = split;
      return;
    }
    if (split.empty()) split = std::exchange(split_of_batches_, "");
    if (!split.empty() && split_.empty()) {
      row_.start(number);
      pairs_.read(line, split, row_);
    }
    if (heading_epoch_) {
      row_.epoch = heading_epoch_;
    } else if (last_epoch_ && has_held_out_score()) {
      // The same metric once more is of something else, such as a model that was loaded at the end.
      std::erase_if(row_.scores, [&](const LogRow::Score& one) { return std::ranges::count(given_, one.metric) > 0; });
      row_.epoch = last_epoch_;
      for (const LogRow::Score& score : row_.scores) placed_by_epoch_before_.insert(score.metric);
    } else if (!has_placed_line_) {
      for (const LogRow::Score& score : row_.scores) before_first_epoch_.emplace(score.metric, number);
    } else {
      // The step that was printed last need not be the one that was validated.
      for (const LogRow::Score& score : row_.scores) {
        if (is_held_out(sink_.name_of(score.metric)) && ++unplaced_[score.metric] > 1)
          sink_.doubt(score.metric,
                      text("line {} gives {} with no step or epoch", number, quote(sink_.name_of(score.metric))));
      }
    }
  }

  /// "test" for "Test set: Average loss: 0.1".
  static std::string split_before_scores(std::string_view line) {
    const std::size_t colon = line.find(':');
    return colon == std::string_view::npos ? "" : held_out_heading(line.substr(0, colon));
  }

  /// A heading is for one step, unless it is the only one: that may stand over a whole list.
  bool section_goes_on() {
    const Place place{row_.epoch, row_.step};
    if (!sections_recur_ || section_place_.value_or(place) != place) return false;
    section_place_ = place;
    return true;
  }

  /// "Validation" or "Training" says what the scores on the lines below are of. Returns whether the line is such.
  bool read_section_heading(std::string_view line) {
    static const Pattern kTrainingHeading(R"((?i)\W*train(ing)?( (results?|phase|set|metrics))?\W*$)");
    if (!may_be_section_heading(line)) return false;
    std::string split = held_out_heading(line);
    if (split.empty() && !kTrainingHeading.match(line)) return false;
    if (!split.empty() && ++held_out_sections_ > 1) sections_recur_ = true;
    split_ = std::move(split);
    section_place_.reset();
    return true;
  }

  /// "Epoch 3/10" is followed by its scores on a line of their own. Returns whether the line is such.
  bool read_epoch_heading(std::string_view line) {
    static const Pattern kEpochHeading(R"((?i)\W*epoch\W{1,3}(\d{1,15})(\s*(/|of)\s*\d+)?\W*$)");
    if (!starts_with_word_in_any_case(without_decoration(line), "epoch")) return false;
    const auto heading = kEpochHeading.match(line);
    if (!heading) return false;
    heading_epoch_ = parse_int((*heading)[1]);
    split_.clear();
    return true;
  }

  /// Returns whether the line is one such as "saving model in :runs/a/ckpt".
  bool read_save_notice(std::string_view line) {
    static const Pattern kSaveNotice(R"(saving model in\s*:\s*(\S+))");
    if (!contains(line, "saving model in")) return false;
    const auto notice = kSaveNotice.search(line);
    if (notice) sink_.add_save(base_name(folder_of((*notice)[1])));
    return notice.has_value();
  }

  LogSink& sink_;
  PairReader pairs_;
  LogRow row_;
  std::string plain_line_;

  std::optional<std::int64_t> heading_epoch_;
  std::string split_;
  std::optional<Place> section_place_;
  std::size_t held_out_sections_ = 0;
  bool sections_recur_ = false;
  bool tests_recur_ = false;
  /// Of the last line that had a step or an epoch.
  std::optional<std::int64_t> last_epoch_;
  bool has_placed_line_ = false;
  /// The metrics of that line, and of those since.
  std::vector<MetricId> given_;
  std::map<MetricId, std::size_t> unplaced_;
  std::set<MetricId> placed_by_epoch_before_;
  /// With the number of the line.
  std::map<MetricId, std::size_t> before_first_epoch_;
  std::string split_of_batches_;
  /// Of several that look like held-out scores, as long as no such score has been read.
  std::optional<std::size_t> first_likely_line_;
};

}  // namespace

std::unique_ptr<LineReader> console_reader(const Sample& sample, LogSink& sink) {
  return std::make_unique<ConsoleReader>(sample, sink);
}

}  // namespace tensorkeep
