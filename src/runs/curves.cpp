#include "runs/curves.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "conventions/file_names.h"
#include "conventions/metrics.h"
#include "formats/format.h"
#include "formats/step_names.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/read_source.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

/// The same for two spellings of one metric, also for "train/loss" and "loss".
std::string key_of_curve(std::string_view metric) {
  constexpr std::string_view kTraining = "train_";
  const std::string words = in_words(metric);
  return essence_of_metric(words.starts_with(kTraining) ? words.substr(kTraining.size()) : words);
}

/// Either may have been rounded: to three digits, or to a few decimals, as in "model-0.04.keras".
bool is_same_value(double a, double b) {
  const double difference = std::fabs(a - b);
  if (difference <= 0.0051 * std::fabs(a)) return true;
  const auto is_rounded = [&](double value) {
    return value != 0 && std::ranges::any_of(std::array{1e2, 1e3, 1e4}, [&](double scale) {
             return std::round(value * scale) / scale == value && difference <= 0.51 / scale;
           });
  };
  return is_rounded(a) || is_rounded(b);
}

bool passes_through(const Curve& curve, Curve::Point point) {
  return std::ranges::any_of(std::ranges::equal_range(curve.points, point.x, {}, &Curve::Point::x), [&](auto own) {
    return std::isfinite(point.y) ? is_same_value(point.y, own.y) : !std::isfinite(own.y);
  });
}

/// Whether most of the points that lie within the curve's stretch are on it, and so are the same record.
bool runs_along(const Curve& curve, const std::vector<Curve::Point>& points, double offset = 0) {
  std::size_t within = 0;
  std::size_t on_curve = 0;
  for (const Curve::Point& point : points) {
    const double x = point.x + offset;
    if (x < curve.points.front().x || x > curve.points.back().x) continue;
    ++within;
    if (passes_through(curve, {x, point.y})) ++on_curve;
  }
  return 2 * on_curve > within;
}

std::string axis_of_saves(const Listing& listing) {
  const auto all_count = [&](Counts counts) {
    return std::ranges::all_of(listing.entries,
                               [&](const Entry& entry) { return entry.metrics.empty() || entry.counts == counts; });
  };
  if (listing.training.is_ours || all_count(Counts::kSteps)) return "step";
  return all_count(Counts::kEpochs) ? "epoch" : "checkpoint";
}

std::map<std::string, Curve> curves_of_scores(const Listing& listing) {
  std::map<std::string, Curve> curves;
  const std::string axis = axis_of_saves(listing);
  for (std::size_t i = 0; i < listing.entries.size(); ++i) {
    const Entry& entry = listing.entries[i];
    if (!may_get_scores(entry)) continue;
    for (const auto& [metric, score] : entry.metrics) {
      Curve& curve = curves.try_emplace(metric, Curve{.metric = metric, .axis = axis}).first->second;
      curve.put_save(i, {static_cast<double>(entry.step), score});
    }
  }
  return curves;
}

/// What to add to a save's number to get its x on a log's curve, if one number does it for all. Lightning logs the
/// save of step 80 at step 79.
std::optional<double> offset_of_saves(const Curve& logged, const Curve& scores) {
  std::set<double> offsets;
  for (const auto& [entry, point] : logged.saves) {
    if (scores.saves.contains(entry)) offsets.insert(point.x - scores.saves.at(entry).x);
  }
  if (offsets.size() > 1) return std::nullopt;
  if (offsets.empty() && logged.axis == scores.axis) offsets = {-1, 0};
  for (auto offset = offsets.rbegin(); offset != offsets.rend(); ++offset) {
    if (runs_along(logged, scores.points, *offset)) return *offset;
  }
  return std::nullopt;
}

/// Where the log counts otherwise, as Keras's does by epoch beside saves by step, the very same values show the saves'
/// places. Returns false unless all are found, in their order.
bool place_by_values(Curve& logged, const Curve& scores) {
  std::map<std::size_t, Curve::Point> places;
  auto next = logged.points.begin();
  for (const auto& [entry, score] : scores.saves) {
    const double wanted = score.y;
    next = std::find_if(next, logged.points.end(),
                        [&](Curve::Point point) { return std::fabs(point.y - wanted) <= 1e-6 * std::fabs(wanted); });
    if (next == logged.points.end()) return false;
    places[entry] = *next;
  }
  // One value that stays the same shows nothing.
  if (places.begin()->second.x == places.rbegin()->second.x) return false;
  logged.saves = std::move(places);
  return true;
}

/// Puts the saves' scores on a log's curve. Returns false if that is not where they belong.
bool take_in_scores(Curve& logged, const Curve& scores) {
  const auto has_same_score = [&](const auto& save) {
    const auto found = logged.saves.find(save.first);
    return found != logged.saves.end() && passes_through(logged, {found->second.x, save.second.y});
  };
  if (const auto offset = offset_of_saves(logged, scores)) {
    for (const auto& save : scores.saves) {
      if (!has_same_score(save)) logged.put_save(save.first, {save.second.x + *offset, save.second.y});
    }
  } else if (!std::ranges::all_of(scores.saves, has_same_score) && !place_by_values(logged, scores)) {
    return false;
  }
  logged.metric = scores.metric;
  return true;
}

class CurveCollector {
 public:
  CurveCollector(FileSystem& fs, const Listing& listing, const RunOptions& options, std::size_t most_points)
      : fs_(fs), listing_(listing), options_(options), most_points_(most_points) {}

  /// The Trainer keeps its log in each save: in a file, or among the values of one of our steps.
  void add_log_in_newest_save() {
    const Entry* newest = newest_complete(listing_);
    if (!newest || !fs_.is_directory(newest->path)) return;
    const std::string path = join_path(newest->path, text("{}.json", kLogInSave));
    noting_failure([&] {
      if (!listing_.training.is_ours) {
        if (fs_.is_file(path)) add_log({.path = path, .files = {path}});
        return;
      }
      const Checkpoint step = read_file(fs_, join_path(newest->path, kManifestName));
      const auto document = as_json(step.tree[kLogInSave].str_or(""));
      if (!document) return;
      LogDigest log(path, listing_, options_);
      log.all_rows.emplace(most_points_);
      read_json_document(*document, log);
      log.finish();
      add_curves_of(log);
    });
  }

  /// Console text may say anything, so it is read only if the other logs lack the training's own loss.
  void add_logs(std::vector<LogSource> sources) {
    const auto is_console = [](const LogSource& source) { return source.form == LogSource::Form::kConsole; };
    const auto is_logged_loss = [](const Curve& curve) { return is_training_loss(curve.metric); };
    std::ranges::stable_partition(sources, std::not_fn(is_console));
    for (const LogSource& source : sources) {
      if (is_console(source) && std::ranges::any_of(found_.curves, is_logged_loss)) break;
      noting_failure([&] { add_log(source); });
    }
  }

  /// Call it last.
  RunCurves with_scores_of_saves() {
    for (auto& [metric, scores] : curves_of_scores(listing_)) {
      const auto takes_them = [&, &own = scores](std::size_t i) { return take_in_scores(found_.curves[i], own); };
      if (std::ranges::none_of(namesakes_[key_of_curve(metric)], takes_them))
        found_.curves.push_back(std::move(scores));
    }
    return std::move(found_);
  }

 private:
  /// The other curves are worth drawing even so.
  template <class Read>
  void noting_failure(const Read& read) {
    try {
      read();
    } catch (const Error& error) {
      found_.notes.push_back(text("ignored {}", first_line_of(error.what())));
    }
  }

  void add_log(const LogSource& source) { add_curves_of(*digest_of(fs_, source, listing_, options_, most_points_)); }

  void add_curves_of(const LogDigest& log) {
    const std::size_t first_of_log = found_.curves.size();
    for (Curve& curve : curves_of_log(log, listing_, options_, found_.notes)) {
      std::vector<std::size_t>& namesakes = namesakes_[key_of_curve(curve.metric)];
      const auto same = std::ranges::find_if(namesakes, [&](std::size_t i) {
        const Curve& known = found_.curves[i];
        return i < first_of_log && known.axis == curve.axis && runs_along(known, curve.points);
      });
      if (same == namesakes.end()) {
        namesakes.push_back(found_.curves.size());
        found_.curves.push_back(std::move(curve));
      } else {
        extend(found_.curves[*same], curve);
      }
    }
  }

  /// Two loggers may have begun, or been flushed, at different times.
  static void extend(Curve& known, const Curve& other) {
    const auto start = std::ranges::lower_bound(other.points, known.points.front().x, {}, &Curve::Point::x);
    const auto end = std::ranges::upper_bound(other.points, known.points.back().x, {}, &Curve::Point::x);
    known.points.insert(known.points.begin(), other.points.begin(), start);
    known.points.insert(known.points.end(), end, other.points.end());
    if (known.superseded.empty()) known.superseded = other.superseded;
    for (const auto& [entry, point] : other.saves) {
      if (!known.saves.contains(entry)) known.put_save(entry, point);
    }
  }

  FileSystem& fs_;
  const Listing& listing_;
  const RunOptions& options_;
  std::size_t most_points_;
  RunCurves found_;
  /// The indices of the logs' curves, by key_of_curve().
  std::map<std::string, std::vector<std::size_t>> namesakes_;
};

}  // namespace

const Entry* newest_complete(const Listing& listing) {
  const auto& entries = listing.entries;
  const auto found = std::ranges::find(entries.rbegin(), entries.rend(), State::kComplete, &Entry::state);
  return found == entries.rend() ? nullptr : &*found;
}

RunCurves curves_of_run(FileSystem& fs, const std::string& given_folder, const Listing& listing,
                        const RunOptions& options, std::size_t most_points) {
  CurveCollector collector(fs, listing, options, most_points);
  if (options.log.empty()) {
    collector.add_log_in_newest_save();
    collector.add_logs(find_logs(fs, given_folder, listing));
  } else {
    collector.add_logs(sources_at(fs, options.log, listing));
  }
  return collector.with_scores_of_saves();
}

}  // namespace tensorkeep
