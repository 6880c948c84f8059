#include "trainers/logs/find.h"

#include <algorithm>
#include <cerrno>
#include <set>

#include "conventions/metrics.h"
#include "conventions/save_names.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/log.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

/// "logs/train", "lightning_logs/version_0" and "20250102_100000/vis_data" are two levels down.
constexpr int kLevelsSearched = 2;
constexpr int kMostLevelsAboveSaves = 6;

/// Runs `look`. A folder that is gone, or is not ours to read, as "lost+found" is not, has no logs.
template <class Look>
void unless_forbidden(const Look& look) {
  try {
    look();
  } catch (const IoError& error) {
    if (error.code() != EACCES && error.code() != EPERM && error.code() != ENOENT && error.code() != ELOOP) throw;
  }
}

/// Whether a name shows that its folder is a save, or holds saves of its own.
bool is_sign_of_saves(std::string_view name) {
  static const Pattern kSign(R"((?x)
      .*\.(pt|pth|pth\.tar|ckpt|safetensors|index|h5|keras|msgpack|distcp)$  # model_3.pt
    | (checkpoints?|ckpts?|weights)$                                         # checkpoints
    | (checkpoint|ckpt)[_-]\d+$                                              # checkpoint-500
  )");
  return kSign.match(name).has_value();
}

/// Whether two names differ only in their numbers, as "version_0" and "version_12" do.
bool differ_only_in_numbers(std::string first, std::string second) {
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  std::erase_if(first, is_digit);
  std::erase_if(second, is_digit);
  return first == second;
}

bool starts_as_json_lines(FileSystem& fs, const std::string& path) {
  const SourcePtr file = fs.open(path);
  return read_range(*file, 0, std::min<std::uint64_t>(file->size(), 2)) == "{\"";
}

std::optional<LogSource> log_with_usual_name(FileSystem& fs, const std::string& folder, const std::string& name) {
  static const Pattern kTable(R"((?ix) (?: (?: (val(?:id(?:ation)?)?|dev|eval) | train(?:ing)? ) [_-]? )?
      (?:metrics|history|logs?|training|results|summary|progress|scalars) \. (?:csv|tsv|jsonl?|(txt)) (?:\.gz)?$)");
  static const Pattern kSurelyTable(
      R"((?i)(metrics|history|(train(ing)?[_-]?)?log|training)\.(csv|tsv|jsonl)(\.gz)?$)");
  static const Pattern kConsole(R"((?i)((train(ing)?|output|stdout|console)\.(log|out)|nohup\.out)(\.gz)?$)");
  const auto table = kTable.match(name);
  const std::string path = join_path(folder, name);
  // A "results.json" usually holds predictions, and is large.
  if ((!table && !kConsole.match(name)) || contains(name, "results.json") || !fs.is_file(path)) return std::nullopt;
  LogSource source{.form = LogSource::Form::kConsole, .path = path, .files = {path}};
  if (!table) return source;
  source.is_of_validation = !(*table)[1].empty();
  source.is_surely_a_log = kSurelyTable.match(name).has_value();
  const bool is_txt = !(*table)[2].empty();
  if (!is_txt || starts_as_json_lines(fs, path)) source.form = LogSource::Form::kFiles;
  return source;
}

/// A table of any name, such as "losses.csv", is a log if it starts with a column or a key for the step or the epoch.
bool is_table_with_counter(FileSystem& fs, const std::string& path) {
  constexpr std::uint64_t kBytesLookedAt = 4096;
  static const Pattern kTable(R"((?i).*\.(csv|tsv|jsonl)$)");
  static const Pattern kCounter(R"((?im)(^|[,;\t|"])(global_)?(epoch|step|iter(ation)?)([,;\t|"]|\r?$))");
  if (!kTable.match(base_name(path)) || !fs.is_file(path)) return false;
  const SourcePtr file = fs.open(path);
  const std::string start = read_range(*file, 0, std::min(file->size(), kBytesLookedAt));
  return kCounter.search(start).has_value();
}

/// "slurm-1234.out", "train_20260101.log", "log_a.txt".
bool may_be_console_text(FileSystem& fs, const std::string& path) {
  static const Pattern kText(R"((?i).*\.(log|out)$|.*(?<![a-z])log(?![a-z]).*\.txt$)");
  return kText.match(base_name(path)) && fs.is_file(path);
}

/// Some loggers write a table for each metric, such as "Valid_val_loss.csv". Those of training are left out, as their
/// steps may count samples.
bool is_log_in_subfolder(const std::string& name) {
  if (name == "scalars.json" || name == "metrics.csv") return true;
  return name.ends_with(".csv") && is_validation(name) && mode_from_name(name);
}

bool is_tracker_name(std::string_view name) {
  return name == "wandb" || name == "mlruns" || name == "mlflow.db" || name == "mlruns.db" || name.ends_with(".wandb");
}

/// Collects the logs in and below one folder.
class FolderSearch {
 public:
  /// `way_to_saves` is the subfolder that leads to the saves, if they are further down. It and its like are left out.
  FolderSearch(FileSystem& fs, const Listing& listing, std::string folder, std::string way_to_saves)
      : fs_(fs), folder_(std::move(folder)), way_to_saves_(std::move(way_to_saves)) {
    for (const Entry& entry : listing.entries) {
      names_of_saves_.insert(entry.name);
      names_of_saves_.insert(entry.companions.begin(), entry.companions.end());
    }
  }

  /// For a folder that the user names: all logs below it are meant, also those that lie beside saves.
  void include_folders_with_saves() { includes_folders_with_saves_ = true; }

  /// Call it once.
  std::vector<LogSource> run() {
    unless_forbidden([&] {
      for (const std::string& name : fs_.list(folder_)) unless_forbidden([&] { look_at_own(name); });
      if (is_mlflow_run_folder(fs_, folder_)) add_tracker(folder_);
    });
    for (auto& [name, files] : files_by_name_) {
      const std::string path = files.size() == 1 ? files[0] : join_path(folder_, "*/" + name);
      found_.push_back({.path = path, .files = std::move(files)});
    }
    if (!event_files_.empty()) {
      found_.push_back({.form = LogSource::Form::kEvents,
                        .path = join_path(folder_, "events.out.tfevents.*"),
                        .files = std::move(event_files_)});
    }
    add_as_last_resort(std::move(other_tables_));
    add_as_last_resort(std::move(other_texts_));
    return std::move(found_);
  }

 private:
  void look_at_own(const std::string& name) {
    if (names_of_saves_.contains(name)) return;
    if (!way_to_saves_.empty() && differ_only_in_numbers(name, way_to_saves_)) return;
    if (auto source = log_with_usual_name(fs_, folder_, name)) {
      found_.push_back(std::move(*source));
    } else {
      look_at(folder_, name, kLevelsSearched);
    }
  }

  void look_at(const std::string& folder, const std::string& name, int levels_left) {
    const std::string path = join_path(folder, name);
    if (name.starts_with('.')) return;
    const bool is_near = folder == folder_ || is_folder_of_logs(folder);
    if (is_tracker_name(name)) {
      add_tracker(path);
    } else if (is_event_file(name)) {
      event_files_.push_back(path);
    } else if (const auto log = is_folder_of_logs(folder) ? log_with_usual_name(fs_, folder, name) : std::nullopt) {
      found_.push_back(*log);
    } else if (is_log_in_subfolder(name)) {
      // Each start of a training may write one, into a folder of its own.
      files_by_name_[name].push_back(path);
    } else if (is_near && is_table_with_counter(fs_, path)) {
      other_tables_.push_back(path);
    } else if (is_near && may_be_console_text(fs_, path)) {
      other_texts_.push_back(path);
    } else if (levels_left > 0 && !is_sign_of_saves(name) && !contains(name, ".data-")) {
      unless_forbidden([&] { look_below(path, levels_left - 1); });
    }
  }

  bool is_folder_of_logs(const std::string& folder) const {
    return folder == join_path(folder_, "logs") || folder == join_path(folder_, "log");
  }

  void look_below(const std::string& folder, int levels_left) {
    // A folder with so many names holds data.
    constexpr std::size_t kMostNamesLookedInto = 2000;
    if (!fs_.is_directory(folder)) return;
    std::vector<std::string> names = fs_.list(folder);
    // It is a save, or another run.
    if (!includes_folders_with_saves_ && std::ranges::any_of(names, is_sign_of_saves)) return;
    // "version_2" comes before "version_10".
    std::ranges::stable_sort(names, {}, [](const std::string& name) { return is_event_file(name) ? 0 : name.size(); });
    for (const std::string& name : names) look_at(folder, name, names.size() > kMostNamesLookedInto ? 0 : levels_left);
  }

  /// They are read as one log, from the oldest on, so that two trainings are seen to be two.
  void add_as_last_resort(std::vector<std::string> files) {
    if (files.empty()) return;
    std::map<std::string, double> times;
    for (const std::string& file : files) times[file] = fs_.stat(file).value_or(FileInfo()).modified;
    std::ranges::stable_sort(files, {}, [&](const std::string& file) { return times[file]; });
    const std::string path = files.size() == 1 ? files[0] : text("{} and {} more", files.back(), files.size() - 1);
    found_.push_back({.form = LogSource::Form::kConsole, .path = path, .files = std::move(files)});
  }

  void add_tracker(const std::string& path) { found_.push_back({.form = LogSource::Form::kTracker, .path = path}); }

  FileSystem& fs_;
  std::string folder_;
  std::string way_to_saves_;
  std::set<std::string> names_of_saves_;
  bool includes_folders_with_saves_ = false;
  std::vector<LogSource> found_;
  std::map<std::string, std::vector<std::string>> files_by_name_;
  std::vector<std::string> event_files_;
  /// Files whose names do not say that they are logs.
  std::vector<std::string> other_tables_;
  std::vector<std::string> other_texts_;
};

/// How many levels `folder` is below `given_folder`. 0 if it is not.
int levels_below(const std::string& given_folder, std::string folder) {
  const auto normal = [](const std::string& path) { return join_path(folder_of(path), base_name(path)); };
  for (int levels = 0; levels <= kMostLevelsAboveSaves; ++levels) {
    if (normal(folder) == normal(given_folder)) return levels;
    folder = folder_of(folder);
  }
  return 0;
}

/// "checkpoints-a" and "checkpoints-b" may share the trackers' stores beside them.
void add_shared_stores(FileSystem& fs, const std::string& saves_folder, std::vector<LogSource>& found) {
  static const Pattern kOneOfSeveral(R"((checkpoints?|ckpts?)[_.-].)");
  if (!kOneOfSeveral.match(base_name(saves_folder))) return;
  const std::string above = folder_of(saves_folder);
  unless_forbidden([&] {
    for (const std::string& name : fs.list(above)) {
      if (!is_tracker_name(name)) continue;
      found.push_back(
          {.form = LogSource::Form::kTracker, .path = join_path(above, name), .origin = StoreOrigin::kShared});
    }
  });
}

bool is_last_resort(const LogSource& source) { return source.form == LogSource::Form::kConsole; }

}  // namespace

std::vector<LogSource> find_logs(FileSystem& fs, const std::string& given_folder, const Listing& listing) {
  std::vector<LogSource> found = FolderSearch(fs, listing, listing.folder, "").run();
  std::string folder = spelled_out(listing.folder);
  int levels_up = levels_below(given_folder, listing.folder);
  if (levels_up == 0 && std::ranges::all_of(found, is_last_resort)) {
    if (names_folder_of_saves(base_name(folder))) levels_up = 1;
    add_shared_stores(fs, folder, found);
  }
  for (int level = 0; level < levels_up; ++level) {
    const std::string way_to_saves = base_name(folder);
    folder = folder_of(folder);
    std::ranges::move(FolderSearch(fs, listing, folder, way_to_saves).run(), std::back_inserter(found));
  }
  return found;
}

std::vector<LogSource> logs_in_named_folder(FileSystem& fs, const std::string& folder, const Listing& listing) {
  // Unlike in a search, it is an error if this one may not be read.
  fs.list(folder);
  FolderSearch search(fs, listing, folder, "");
  search.include_folders_with_saves();
  std::vector<LogSource> found = search.run();
  if (!std::ranges::all_of(found, is_last_resort)) std::erase_if(found, is_last_resort);
  for (LogSource& source : found) source.origin = StoreOrigin::kNamed;
  return found;
}

std::string split_of_event_file(const std::string& path) {
  static const Pattern kSplit(R"((\w+_)?(train|eval|val|valid|validation|dev|test)(_\w+)?$)");
  const std::string folder_name = base_name(spelled_out(folder_of(path)));
  const auto split = kSplit.match(folder_name);
  if (!split) return "";
  // add_scalars("loss", {"train": ..., "val": ...}) writes "loss" into "loss_train" and "loss_val".
  const bool starts_with_metric = mode_from_name((*split)[1]).has_value();
  if (starts_with_metric) return text("{}{}", (*split)[2], (*split)[3]);
  return (*split)[1].empty() ? folder_name : "";
}

}  // namespace tensorkeep
