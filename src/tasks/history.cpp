#include "tasks/history.h"

#include <ctime>

#include "io/paths.h"
#include "tensorkeep/core/error.h"

namespace tensorkeep {
namespace {

void add_files_at(FileSystem& fs, const std::string& path, std::vector<FileInfo>& files) {
  const std::optional<FileInfo> found = fs.stat(path);
  if (!found) return;
  if (!found->is_directory) {
    files.push_back(*found);
  } else if (!found->is_link) {
    for (const std::string& name : fs.list(path)) add_files_at(fs, join_path(path, name), files);
  }
}

}  // namespace

Value to_value(const Entry& entry) {
  const Value metrics = Value::map();
  for (const auto& [name, score] : entry.metrics) metrics.add(name, score);
  Value result = Value::map({{"step", entry.step},
                             {"path", entry.path},
                             {"time", entry.time},
                             {"metrics", metrics},
                             {"state", name_of(entry.state)},
                             {"pinned", entry.pinned},
                             {"finite", entry.finite}});
  if (!entry.resumable) result.add("resumable", false);
  if (entry.epoch) result.add("epoch", entry.epoch);
  if (!entry.spared.empty()) result.add("spared", entry.spared);
  if (!entry.problem.empty()) result.add("problem", entry.problem);
  return result;
}

Value to_value(const Repair& repair, bool was_applied) {
  const Value recovered = Value::list();
  const Value missing = Value::list();
  const Value broken = Value::list();
  for (const Entry& entry : repair.recovered) recovered.push_back(to_value(entry));
  for (const Entry& entry : repair.missing) missing.push_back(to_value(entry));
  for (const auto& [name, fault] : repair.broken) broken.push_back(Value::map({{"name", name}, {"problem", fault}}));
  return Value::map({{"applied", was_applied},
                     {"recovered", recovered},
                     {"missing", missing},
                     {"pinned", Value::list_of(repair.pinned)},
                     {"resumable", Value::list_of(repair.resumable)},
                     {"broken", broken},
                     {"damaged_records", repair.damaged_records}});
}

std::optional<Ranking> ranking_if_clear(const Listing& listing, const Criterion& criterion) {
  try {
    return resolve(listing, criterion);
  } catch (const Error&) {
    if (!criterion.metric.empty()) throw;
    return std::nullopt;
  }
}

std::vector<std::string> leading_metrics(const Listing& listing, const std::optional<Ranking>& ranking,
                                         std::size_t most) {
  std::vector<std::string> metrics = quality_metrics(listing);
  std::erase_if(metrics, [&](const std::string& metric) {
    return listing.unmatched.contains(metric) || (ranking && metric == ranking->metric);
  });
  if (ranking) metrics.insert(metrics.begin(), ranking->metric);
  metrics.resize(std::min(metrics.size(), most));
  return metrics;
}

std::optional<std::size_t> best_index(const Listing& listing, const std::optional<Ranking>& ranking) {
  for (const std::size_t i : ranking ? ranking->order(listing.entries) : std::vector<std::size_t>()) {
    if (listing.entries[i].state == State::kComplete && listing.entries[i].finite) return i;
  }
  return std::nullopt;
}

std::vector<std::string> SweepHistory::metrics(std::size_t most) const {
  std::vector<std::string> all;
  if (ranking) all.push_back(ranking->metric);
  for (const RankedRun& run : runs) {
    for (const std::string& metric : leading_metrics(run.listing, run.ranking, most)) {
      if (all.size() < most && std::ranges::count(all, metric) == 0) all.push_back(metric);
    }
  }
  return all;
}

SweepHistory history_of(Sweep& sweep, const Criterion& criterion) {
  SweepHistory history;
  sweep.history();
  try {
    const Best best = sweep.best(1, criterion);
    history.ranking = best.ranking;
    if (!best.entries.empty()) history.best = best.entries[0].path;
  } catch (const Error&) {
    // A history is worth showing even so, unless the user has said what is best.
    if (!criterion.metric.empty() || criterion.mode) throw;
  }
  for (const Listing& listing : sweep.runs())
    history.runs.push_back(
        {listing, quality_metrics(listing).empty() ? std::nullopt : ranking_if_clear(listing, criterion)});
  return history;
}

std::string utc_time(double unix_seconds) {
  if (!(unix_seconds > 0 && unix_seconds < 1e11)) return "";
  const auto seconds = static_cast<std::time_t>(unix_seconds);
  std::tm parts{};
  std::string spelled(32, '\0');
  spelled.resize(std::strftime(spelled.data(), spelled.size(), "%F %T", gmtime_r(&seconds, &parts)));
  return spelled;
}

std::vector<FileInfo> files_of(FileSystem& fs, const Entry& entry) {
  std::vector<FileInfo> files;
  if (entry.is_only_recorded()) return files;
  add_files_at(fs, entry.path, files);
  for (const std::string& name : entry.companions) add_files_at(fs, join_path(folder_of(entry.path), name), files);
  return files;
}

void DiskUsage::add(const FileInfo& file) {
  if (file.identity.empty() || files.insert(file.identity).second) bytes += file.size;
}

std::uint64_t stored_size(FileSystem& fs, const Entry& entry, DiskUsage* usage) {
  std::uint64_t total = 0;
  for (const FileInfo& file : files_of(fs, entry)) {
    total += file.size;
    if (usage) usage->add(file);
  }
  return total;
}

}  // namespace tensorkeep
