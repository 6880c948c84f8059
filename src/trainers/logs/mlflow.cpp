// MLflow's two local stores: folders of files, and an SQLite database.

#include <algorithm>

#include "containers/sqlite.h"
#include "core/limits.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"
#include "trainers/logs/trackers.h"

namespace tensorkeep {
namespace {

/// A name such as "val/loss" is a file in a subfolder.
constexpr int kDeepestName = 8;
constexpr std::size_t kMostEpochs = 1'000'000;

/// MLflow keeps each metric by itself, the epoch too. This gives a score the epoch that was logged at its step, or on
/// both sides of it.
class MlflowRows {
 public:
  explicit MlflowRows(LogSink& sink) : sink_(sink) {}

  /// All epochs come before any score.
  void add_epoch(std::int64_t step, double epoch) {
    // Steps that go back were trained again.
    while (!spans_.empty() && spans_.back().first_step > step) spans_.pop_back();
    if (!spans_.empty() && spans_.back().epoch == epoch) {
      spans_.back().last_step = step;
    } else if (epoch == std::floor(epoch) && spans_.size() < kMostEpochs) {
      spans_.push_back({step, step, epoch});
    }
  }

  void add_score(const Field& field, std::int64_t step, double value, std::size_t line) {
    row_.start(line);
    row_.add({.column = Column::kStep}, static_cast<double>(step));
    const auto after = std::ranges::upper_bound(spans_, step, {}, &EpochSpan::first_step);
    if (after != spans_.begin() && step <= std::prev(after)->last_step)
      row_.add({.column = Column::kEpoch}, std::prev(after)->epoch);
    row_.add(field, value);
    sink_.add(row_);
  }

 private:
  struct EpochSpan {
    std::int64_t first_step;
    std::int64_t last_step;
    double epoch;
  };

  LogSink& sink_;
  std::vector<EpochSpan> spans_;
  LogRow row_;
};

/// The machine's load, which is logged by a count of its own.
bool is_system_metric(std::string_view name) { return name.starts_with("system/"); }

/// The files in and below a folder, by their paths within it.
void add_names_below(FileSystem& fs, const std::string& folder, const std::string& prefix, int depth,
                     std::vector<std::string>& names) {
  for (const std::string& name : fs.list(folder)) {
    if (name.starts_with('.')) continue;
    const std::string path = join_path(folder, name);
    if (!fs.is_directory(path)) {
      names.push_back(prefix + name);
    } else if (depth < kDeepestName && !fs.is_link(path)) {
      add_names_below(fs, path, prefix + name + "/", depth + 1, names);
    }
  }
}

std::vector<std::string> names_below(FileSystem& fs, const std::string& folder) {
  std::vector<std::string> names;
  add_names_below(fs, folder, "", 0, names);
  return names;
}

std::string_view take_word_from(std::string_view& line) {
  const std::string_view word = line.substr(0, line.find(' '));
  line.remove_prefix(std::min(word.size() + 1, line.size()));
  return word;
}

/// A line is the time, the value and the step: "1798737486707 3.04 10". A data set's name may follow.
void for_each_value(FileSystem& fs, const std::string& path, LogSink& sink,
                    const std::function<void(std::int64_t step, double value, std::size_t line)>& on_value) {
  std::size_t number = 0;
  for_each_whole_line(fs, path, sink.notes, [&](std::string_view line) {
    ++number;
    if (line.empty()) return;
    take_word_from(line);
    const auto value = parse_double(take_word_from(line));
    const auto step = line.empty() ? 0 : parse_int(take_word_from(line));
    if (!value || !step) damaged("line {} is not a time, a value and a step", number);
    on_value(*step, *value, number);
  });
}

void read_metric_files(FileSystem& fs, const std::string& folder, LogSink& sink) {
  const std::vector<std::string> names = names_below(fs, folder);
  MlflowRows rows(sink);
  const auto epochs = std::ranges::find(names, Column::kEpoch, column_of);
  if (epochs != names.end()) {
    for_each_value(fs, join_path(folder, *epochs), sink,
                   [&](std::int64_t step, double epoch, std::size_t) { rows.add_epoch(step, epoch); });
  }
  for (const std::string& name : names) {
    const Field field = sink.field(name);
    if (field.column != Column::kScore || is_system_metric(name)) continue;
    for_each_value(fs, join_path(folder, name), sink, [&](std::int64_t step, double value, std::size_t line) {
      rows.add_score(field, step, value, line);
    });
  }
}

/// The value of a line such as "run_name: a" in a "meta.yaml".
std::string meta_value(std::string_view meta, std::string_view key) {
  for (const std::string_view line : split(meta, '\n')) {
    if (line.starts_with(key) && line.substr(key.size()).starts_with(':'))
      return replace_all(trim(line.substr(key.size() + 1)), "'", "");
  }
  return "";
}

void add_run_in_folder(FileSystem& fs, const std::string& folder, std::vector<TrackedRun>& runs) {
  const std::string meta = fs.read(join_path(folder, "meta.yaml"));
  const std::string metrics = join_path(folder, "metrics");
  if (meta_value(meta, "lifecycle_stage") == "deleted" || fs.list(metrics).empty()) return;
  TrackedRun run{.id = meta_value(meta, "run_id"),
                 .name = meta_value(meta, "run_name"),
                 .started = parse_double(meta_value(meta, "start_time")).value_or(0) / 1000,
                 .read_scores = [&fs, metrics](LogSink& sink) { read_metric_files(fs, metrics, sink); }};
  if (!std::isfinite(run.started)) run.started = 0;
  for (const char* kind : {"params", "tags"}) {
    const std::string settings = join_path(folder, kind);
    for (const std::string& name : names_below(fs, settings)) {
      if (may_name_folder(name))
        run.settings.emplace_back(name, fs.read(join_path(settings, name)).substr(0, limits::kNameBytes));
    }
  }
  runs.push_back(std::move(run));
}

bool has_meta_file(FileSystem& fs, const std::string& folder) {
  return fs.is_directory(folder) && fs.is_file(join_path(folder, "meta.yaml"));
}

/// Returns whether the folder is a run or an experiment.
bool add_runs_of_experiment(FileSystem& fs, const std::string& folder, std::vector<TrackedRun>& runs) {
  if (!has_meta_file(fs, folder)) return false;
  if (is_mlflow_run_folder(fs, folder)) {
    add_run_in_folder(fs, folder, runs);
    return true;
  }
  if (meta_value(fs.read(join_path(folder, "meta.yaml")), "experiment_id").empty()) return false;
  for (const std::string& name : fs.list(folder)) {
    if (is_mlflow_run_folder(fs, join_path(folder, name))) add_run_in_folder(fs, join_path(folder, name), runs);
  }
  return true;
}

/// Runs `read` on the database, and makes sure that it saw one version of it.
void read_one_version(FileSystem& fs, const std::string& path, const std::function<void(SqliteFile&)>& read) {
  with_context(path, [&] {
    SqliteFile database(fs, path);
    try {
      read(database);
    } catch (const Error& error) {
      if (database.was_written_meanwhile()) throw StoreChangedError(error.what());
      throw;
    }
    if (database.was_written_meanwhile())
      throw StoreChangedError("it keeps changing while it is read\n  hint: try again, or name a copy with --log");
  });
}

void read_metric_table(SqliteFile& database, const std::string& run_id, LogSink& sink) {
  MlflowRows rows(sink);
  std::string epoch_name;
  database.for_each_row(
      "SELECT key, step, value FROM metrics WHERE run_uuid = ?1 AND key LIKE '%epoch%' ORDER BY rowid", run_id,
      [&](const SqliteRow& row) {
        if (sink.field(row.string(0)).column != Column::kEpoch) return;
        if (epoch_name.empty()) epoch_name = row.string(0);
        if (epoch_name == row.string(0)) rows.add_epoch(row.integer(1), row.real(2));
      });
  std::size_t number = 0;
  database.for_each_row("SELECT key, step, value, is_nan FROM metrics WHERE run_uuid = ?1 ORDER BY rowid", run_id,
                        [&](const SqliteRow& row) {
                          ++number;
                          const Field field = sink.field(row.string(0));
                          if (field.column != Column::kScore || is_system_metric(row.string(0))) return;
                          const bool is_nan = row.integer(3) != 0;
                          rows.add_score(field, row.integer(1), is_nan ? NAN : row.real(2), number);
                        });
}

}  // namespace

bool is_mlflow_run_folder(FileSystem& fs, const std::string& folder) {
  return has_meta_file(fs, folder) && fs.is_directory(join_path(folder, "metrics"));
}

std::optional<std::vector<TrackedRun>> mlflow_runs_in_folder(FileSystem& fs, const std::string& folder) {
  std::vector<TrackedRun> runs;
  if (add_runs_of_experiment(fs, folder, runs)) return runs;
  bool is_store = false;
  for (const std::string& name : fs.list(folder)) {
    // Experiments are numbered.
    if (parse_int(name) && add_runs_of_experiment(fs, join_path(folder, name), runs)) is_store = true;
  }
  if (!is_store) return std::nullopt;
  return runs;
}

std::vector<TrackedRun> mlflow_runs_in_database(FileSystem& fs, const std::string& path) {
  std::map<std::string, TrackedRun, std::less<>> by_id;
  const auto add_run = [&](const SqliteRow& row) {
    const std::string id(row.string(0));
    const auto read_scores = [&fs, path, id](LogSink& sink) {
      read_one_version(fs, path, [&](SqliteFile& database) { read_metric_table(database, id, sink); });
    };
    by_id[id] = {.id = id,
                 .name = std::string(row.string(1)),
                 .started = static_cast<double>(row.integer(2)) / 1000,
                 .read_scores = read_scores};
  };
  ByName<bool> names_folder;
  const auto add_setting = [&](const SqliteRow& row) {
    const auto run = by_id.find(row.string(0));
    if (run == by_id.end()) return;
    const auto [known, is_new] = names_folder.try_emplace(std::string(row.string(1)));
    if (is_new) known->second = may_name_folder(known->first);
    if (known->second) run->second.settings.emplace_back(known->first, row.string(2).substr(0, limits::kNameBytes));
  };
  read_one_version(fs, path, [&](SqliteFile& database) {
    database.for_each_row(
        "SELECT run_uuid, name, start_time FROM runs WHERE lifecycle_stage IS NOT 'deleted' AND "
        "EXISTS (SELECT 1 FROM metrics WHERE metrics.run_uuid = runs.run_uuid)",
        "", add_run);
    database.for_each_row("SELECT run_uuid, key, value FROM params", "", add_setting);
    database.for_each_row("SELECT run_uuid, key, value FROM tags", "", add_setting);
  });
  std::vector<TrackedRun> runs;
  runs.reserve(by_id.size());
  for (auto& item : by_id) runs.push_back(std::move(item.second));
  return runs;
}

}  // namespace tensorkeep
