#include <filesystem>

#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

/// The "loss" in "val_log.csv" must not be taken for the one in "train_log.csv".
void name_as_validation(Log& log) {
  static const Pattern kHasSplit(R"((?i).*(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|eval|test)(?![a-z]))");
  const auto rename = [](auto& scores) {
    std::remove_reference_t<decltype(scores)> renamed;
    for (const auto& [name, value] : scores) renamed[kHasSplit.match(name) ? name : "val_" + name] = value;
    scores = std::move(renamed);
  };
  for (LogRecord& record : log.records) {
    rename(record.metrics);
    rename(record.doubts);
  }
}

/// It has no records if the file is not a log.
Log read_if_log(FileSystem& fs, const std::string& folder, const std::string& name) {
  static const Pattern kLikely(
      R"((?i)(?:(?:(val(?:id(?:ation)?)?|dev|eval)|train(?:ing)?)[_-]?)?(?:metrics|history|logs?|training|results|summary|progress)\.(?:csv|tsv|jsonl?|(txt))$)");
  static const Pattern kCertain(R"((?i)(metrics|history|(train(ing)?[_-]?)?log|training)\.(csv|tsv|jsonl)$)");
  const auto parts = kLikely.match(name);
  const std::string path = join_path(folder, name);
  // A "results.json" usually holds predictions, and is large.
  if (!parts || name.ends_with("results.json") || !fs.is_file(path)) return {};
  // Free text is read only when the user names it, but JSON Lines are often kept in "log.txt".
  if (!(*parts)[2].empty()) {
    const SourcePtr file = fs.open(path);
    if (read_range(*file, 0, std::min<std::uint64_t>(file->size(), 2)) != "{\"") return {};
  }
  Log log = read_text_file(fs, path);
  if (log.records.empty() && kCertain.match(name)) fail_without_scores(path);
  if (!(*parts)[1].empty()) name_as_validation(log);
  return log;
}

}  // namespace

FoundLogs find_logs(FileSystem& fs, const std::string& folder) {
  FoundLogs found;
  const auto try_to = [&](const auto& read) {
    try {
      if (Log log = read(); !log.records.empty()) found.logs.push_back(std::move(log));
    } catch (const IoError&) {
      throw;
    } catch (const Error& error) {
      found.problems.emplace_back(split(error.what(), '\n')[0]);
    }
  };
  for (const std::string& name : fs.list(folder)) try_to([&] { return read_if_log(fs, folder, name); });
  try_to([&] {
    Log events{join_path(folder, "events.out.tfevents.*")};
    read_event_folder(fs, folder, events);
    return events;
  });
  return found;
}

std::string spelled_out(const std::string& folder) {
  const std::string name = base_name(folder);
  if (is_url(folder) || (name != "." && name != "..")) return folder;
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::canonical(folder, error);
  return error ? folder : whole.string();
}

}  // namespace tensorkeep
