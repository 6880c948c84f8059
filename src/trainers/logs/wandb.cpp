// The runs that Weights & Biases keeps on the training's machine.

#include <algorithm>
#include <set>

#include "containers/wire_fields.h"
#include "core/limits.h"
#include "core/tree.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"
#include "trainers/logs/trackers.h"
#include "trainers/logs/wandb_records.h"

namespace tensorkeep {
namespace {

// The numbers of fields in Record, RunRecord, and the items of HistoryRecord and ConfigRecord.
constexpr int kRecordHistory = 2, kRecordConfig = 5, kRecordRun = 17;
constexpr int kRunConfig = 4, kRunDisplayName = 8, kRunStartTime = 17;
constexpr int kItems = 1;
constexpr int kItemKey = 1, kItemNestedKey = 2, kItemJson = 16;

constexpr std::string_view kWandbExtension = ".wandb";

/// The message in a field, or nothing.
std::optional<std::string_view> field_in(std::string_view message, int number) {
  for (WireFields fields(message); fields.next();) {
    if (fields.number() == static_cast<std::uint64_t>(number)) return fields.bytes();
  }
  return std::nullopt;
}

/// Calls `on_item` with each name, and its value as JSON. Nested names are joined with "/".
template <class OnItem>
void for_each_item(std::string_view items, const OnItem& on_item) {
  std::string name;
  for (WireFields list(items); list.next();) {
    if (list.number() != kItems) continue;
    name.clear();
    std::string_view json;
    for (WireFields item(list.bytes()); item.next();) {
      if (item.number() == kItemJson) json = item.bytes();
      if (item.number() != kItemKey && item.number() != kItemNestedKey) continue;
      if (!name.empty()) name += '/';
      name.append(item.bytes());
    }
    on_item(name, json);
  }
}

/// Calls `on_number` with each number of one call of `wandb.log`, but for W&B's own, such as "_runtime".
template <class OnNumber>
void for_each_number(std::string_view history, const OnNumber& on_number) {
  for_each_item(history, [&](const std::string& name, std::string_view json) {
    if (name.starts_with('_') && name != "_step") return;
    if (const auto number = parse_double(json)) {
      on_number(name, *number);
      return;
    }
    // Pictures, tables and histograms are objects with a "_type".
    if (!json.starts_with('{') || contains(json, "\"_type\"")) return;
    visit(as_json(json).value_or(Value()), [&](const Value& value, const std::string& path) {
      if (value.is_number()) on_number(name + "/" + path, value.number());
      return value.is(Value::Kind::kMap);
    });
  });
}

template <class OnHistory>
void for_each_history(FileSystem& fs, const std::vector<std::string>& paths, const OnHistory& on_history) {
  for (const std::string& path : paths) {
    const SourcePtr file = fs.open(path);
    with_context(path, [&] {
      for_each_wandb_record(*file, [&](std::string_view record) {
        const auto history = field_in(record, kRecordHistory);
        return !history || on_history(*history);
      });
    });
  }
}

/// What "_step" is in a run.
enum class OwnStep : std::uint8_t {
  kUnused,  ///< The run logs a step of its own, such as "trainer/global_step".
  kGiven,   ///< It skips numbers, so the training passed its step.
  kCalls,   ///< It goes 0, 1, 2, as it does when it only counts calls.
};

OwnStep meaning_of_own_step(FileSystem& fs, const std::vector<std::string>& paths, LogSink& sink) {
  OwnStep meaning = OwnStep::kCalls;
  double calls = 0;
  for_each_history(fs, paths, [&](std::string_view history) {
    for_each_number(history, [&](const std::string& name, double value) {
      const Column column = sink.field(name).column;
      if (column == Column::kStep || column == Column::kGlobalStep) meaning = OwnStep::kUnused;
      if (column != Column::kCallCount) return;
      if (value > calls && meaning == OwnStep::kCalls) meaning = OwnStep::kGiven;
      calls = value + 1;
    });
    return meaning != OwnStep::kUnused;
  });
  return meaning;
}

void read_wandb_history(FileSystem& fs, const std::vector<std::string>& paths, LogSink& sink) {
  const OwnStep own_step = meaning_of_own_step(fs, paths, sink);
  LogRow row;
  for_each_history(fs, paths, [&](std::string_view history) {
    row.start(row.line + 1);
    for_each_number(history, [&](const std::string& name, double value) {
      Field field = sink.field(name);
      if (field.column == Column::kCallCount && own_step == OwnStep::kUnused) return;
      if (field.column == Column::kCallCount && own_step == OwnStep::kGiven) field.column = Column::kStep;
      row.add(field, value);
    });
    if (row.is_placed()) sink.add(row);
    return true;
  });
}

void add_wandb_settings(std::string_view config, TrackedRun& run) {
  for_each_item(config, [&](const std::string& name, std::string_view json) {
    if (name.starts_with('_')) return;
    const Value item = as_json(text("{{\"value\": {}}}", json)).value_or(Value());
    visit(item["value"], [&](const Value& value, const std::string& path) {
      const std::string whole_name = path.empty() ? name : name + "/" + path;
      if (value.is(Value::Kind::kString) && may_name_folder(whole_name))
        run.settings.emplace_back(whole_name, value.str().substr(0, limits::kNameBytes));
      return value.is(Value::Kind::kMap);
    });
  });
}

void describe_wandb_run(std::string_view run_record, TrackedRun& run) {
  add_wandb_settings(field_in(run_record, kRunConfig).value_or(""), run);
  if (const auto name = field_in(run_record, kRunDisplayName)) run.name = *name;
  WireFields start_time(field_in(run_record, kRunStartTime).value_or(""));
  if (run.started == 0 && start_time.next()) run.started = static_cast<double>(start_time.integer());
}

/// Reads the settings, which come before the first scores. Returns whether there are any of those.
bool read_wandb_start(FileSystem& fs, const std::string& path, TrackedRun& run) {
  bool has_history = false;
  const SourcePtr file = fs.open(path);
  with_context(path, [&] {
    for_each_wandb_record(*file, [&](std::string_view record) {
      if (const auto config = field_in(record, kRecordConfig)) add_wandb_settings(*config, run);
      if (const auto run_record = field_in(record, kRecordRun)) describe_wandb_run(*run_record, run);
      has_history = field_in(record, kRecordHistory).has_value();
      return !has_history;
    });
  });
  return has_history;
}

void add_wandb_files_in(FileSystem& fs, const std::string& folder, std::vector<std::string>& paths) {
  for (const std::string& name : fs.list(folder)) {
    if (name.starts_with("run-") && name.ends_with(kWandbExtension)) paths.push_back(join_path(folder, name));
  }
}

/// From the oldest on, as their folders' names have the time: "offline-run-20250102_100000-ID".
std::vector<std::string> wandb_files_at(FileSystem& fs, const std::string& path) {
  std::vector<std::string> paths;
  if (!fs.is_directory(path)) {
    if (path.ends_with(kWandbExtension) || is_wandb_file(*fs.open(path))) paths.push_back(path);
    return paths;
  }
  add_wandb_files_in(fs, path, paths);
  std::set<std::pair<std::string, std::string>> folders_by_time;
  for (const std::string& name : fs.list(path)) {
    if (name.starts_with("run-") || name.starts_with("offline-run-"))
      folders_by_time.emplace(name.substr(name.find("run-")), join_path(path, name));
  }
  for (const auto& folder : folders_by_time) {
    if (fs.is_directory(folder.second)) add_wandb_files_in(fs, folder.second, paths);
  }
  return paths;
}

}  // namespace

std::optional<std::vector<TrackedRun>> wandb_runs(FileSystem& fs, const std::string& path) {
  // A resumed run has a new folder, and a file of the same name.
  std::map<std::string, std::vector<std::string>> files_by_name;
  for (const std::string& file : wandb_files_at(fs, path)) files_by_name[base_name(file)].push_back(file);
  if (files_by_name.empty()) return std::nullopt;

  std::vector<TrackedRun> runs;
  for (const auto& [name, files] : files_by_name) {
    TrackedRun run{.id = without_suffix(name.substr(name.find('-') + 1), kWandbExtension)};
    bool has_history = false;
    for (const std::string& file : files) {
      if (read_wandb_start(fs, file, run)) has_history = true;
    }
    run.read_scores = [&fs, paths = files](LogSink& sink) { read_wandb_history(fs, paths, sink); };
    if (has_history) runs.push_back(std::move(run));
  }
  return runs;
}

}  // namespace tensorkeep
