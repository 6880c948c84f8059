// Rows from what a training printed.

#include <algorithm>

#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/pairs.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kLongestTextLine = 8192;
constexpr std::size_t kLongestHeading = 200;
/// What is known about shapes of line is forgotten once it takes about this much memory.
constexpr std::size_t kMostBytesOfShapes = 16 << 20;
constexpr std::size_t kMostPlansOfShape = 256;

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

enum class LineKind : std::uint8_t {
  kPairs,
  kSectionHeading,  ///< "Validation", or "Training": it says what the scores below it are of.
  kEpochHeading,    ///< "Epoch 3/10", with the scores on a line of their own.
  kSaveNotice,      ///< "saving model in :runs/a/ckpt".
};

/// What is the same for all lines of one shape.
struct KnownShape {
  LineKind kind = LineKind::kPairs;
  /// Of a section's heading. Empty for training.
  std::string split;
  bool mentions_test = false;
  /// By the split of the section that the line is in.
  std::map<std::string, std::vector<PairPlan>> plans;
};

const Pattern& epoch_heading_pattern() {
  static const Pattern kEpochHeading(R"((?i)\W*epoch\W{1,3}(\d+)(\s*(/|of)\s*\d+)?\W*$)");
  return kEpochHeading;
}

const Pattern& save_notice_pattern() {
  static const Pattern kSaveNotice(R"(saving model in\s*:\s*(\S+))");
  return kSaveNotice;
}

KnownShape study_shape(std::string_view line) {
  static const Pattern kTrainingHeading(R"((?i)\W*train(ing)?( (results?|phase|set|metrics))?\W*$)");
  KnownShape known{.split = held_out_heading(line), .mentions_test = contains(lower(line), "test")};
  if (!known.split.empty() || kTrainingHeading.match(line)) {
    known.kind = LineKind::kSectionHeading;
  } else if (epoch_heading_pattern().match(line)) {
    known.kind = LineKind::kEpochHeading;
  } else if (save_notice_pattern().search(line)) {
    known.kind = LineKind::kSaveNotice;
  }
  return known;
}

class ConsoleReader final : public LineReader {
 public:
  ConsoleReader(const Sample& sample, LogSink& sink) : sink_(sink) {
    const auto is_heading = [&](const std::string& line) {
      return !held_out_heading(without_colours(line, plain_line_)).empty();
    };
    sections_recur_ = std::ranges::count_if(sample, is_heading) > 1;
  }

  void read(std::string_view raw_line, std::size_t number) override {
    const std::string_view line = trim(without_colours(raw_line, plain_line_));
    row_.start(number);
    if (line.starts_with("{\"")) {
      if (read_json_line(line, sink_, row_)) {
        // An object whose scores are all null still shows which epochs there are.
        if (row_.is_placed()) sink_.add(row_);
        return;
      }
      // A writer that is killed leaves half an object, and perhaps half a number.
      if (!contains(line, "}") || line.rfind("{\"") > line.rfind('}')) return;
    }
    if (line.empty() || line.size() > kLongestTextLine) return;
    KnownShape& known = shape_of(line);
    switch (known.kind) {
      case LineKind::kPairs: read_scores(line, known); break;
      case LineKind::kSectionHeading: start_section(known.split); break;
      case LineKind::kEpochHeading: start_epoch(line); break;
      case LineKind::kSaveNotice: read_save_notice(line); break;
    }
  }

 private:
  using Place = std::pair<std::optional<std::int64_t>, std::optional<std::int64_t>>;

  KnownShape& shape_of(std::string_view line) {
    if (bytes_of_shapes_ > kMostBytesOfShapes) {
      shapes_.clear();
      bytes_of_shapes_ = 0;
    }
    shape_.read(line);
    if (const auto found = shapes_.find(shape_.outline()); found != shapes_.end()) return found->second;
    bytes_of_shapes_ += sizeof(KnownShape) + line.size();
    return shapes_.emplace(shape_.outline(), study_shape(line)).first->second;
  }

  const PairPlan& plan_for(std::string_view line, KnownShape& known) {
    std::vector<PairPlan>& plans = known.plans[split_];
    for (const PairPlan& plan : plans) {
      if (plan.fits(shape_)) return plan;
    }
    if (plans.size() == kMostPlansOfShape) plans.pop_back();
    // A pair takes at least four bytes of a line, and some sixty of a plan.
    bytes_of_shapes_ += 2 * sizeof(PairPlan) + 16 * line.size();
    return plans.emplace_back(line, shape_, split_, sink_);
  }

  void read_scores(std::string_view line, KnownShape& known) {
    const PairPlan* plan = &plan_for(line, known);
    plan->read(line, shape_, row_);
    if (!split_.empty() && row_.is_placed() && !section_goes_on()) {
      split_.clear();
      row_.start(row_.line);
      plan = &plan_for(line, known);
      plan->read(line, shape_, row_);
    }
    if (!row_.is_placed() && plan->has_quality() && !known.mentions_test) row_.epoch = heading_epoch_;
    if (!row_.is_placed() || row_.scores.empty()) return;
    if (plan->repeats_a_name()) drop_contradictions(row_, sink_);
    sink_.add(row_);
  }

  /// A heading is for one step, unless it is the only one: that may stand over a whole list.
  bool section_goes_on() {
    const Place place{row_.epoch, row_.step};
    if (!sections_recur_ || section_place_.value_or(place) != place) return false;
    section_place_ = place;
    return true;
  }

  void start_section(const std::string& split) {
    if (!split.empty() && ++held_out_sections_ > 1) sections_recur_ = true;
    split_ = split;
    section_place_.reset();
  }

  void start_epoch(std::string_view line) {
    if (const auto heading = epoch_heading_pattern().match(line)) {
      row_.add({.column = Column::kEpoch}, parse_double((*heading)[1]).value_or(NAN));
      heading_epoch_ = row_.epoch;
    }
    split_.clear();
  }

  void read_save_notice(std::string_view line) {
    if (const auto notice = save_notice_pattern().search(line)) sink_.add_save(base_name(folder_of((*notice)[1])));
  }

  LogSink& sink_;
  LogRow row_;
  std::string plain_line_;
  LineShape shape_;
  ByName<KnownShape> shapes_;
  std::size_t bytes_of_shapes_ = 0;

  std::optional<std::int64_t> heading_epoch_;
  std::string split_;
  std::optional<Place> section_place_;
  std::size_t held_out_sections_ = 0;
  bool sections_recur_ = false;
};

}  // namespace

std::unique_ptr<LineReader> console_reader(const Sample& sample, LogSink& sink) {
  return std::make_unique<ConsoleReader>(sample, sink);
}

}  // namespace tensorkeep
