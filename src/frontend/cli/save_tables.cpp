#include "frontend/cli/save_tables.h"

#include "frontend/cli/terminal.h"
#include "saves/outline.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {
namespace {

std::string reason_in(const Value& facts) { return text("{}: {}", facts["evidence"].str(), facts["why"].str()); }

void print_names(std::string_view label, const Value& names) {
  std::vector<std::string> words;
  for (const Value& name : names.items()) words.push_back(name.str());
  if (!words.empty()) print(text("{:<15} {}", label, some_of(words, 8)));
}

/// Files that differ only in their numbers, such as shards, share a row.
struct FileRow {
  Value first;
  std::size_t count = 0;
  std::uint64_t bytes = 0;
};

std::vector<FileRow> rows_of_kind(const Value& files, std::string_view kind) {
  std::vector<FileRow> rows;
  for (const Value& file : files.items()) {
    if (file["kind"].str() != kind) continue;
    const bool is_like_last = !rows.empty() && rows.back().first["part"] == file["part"] &&
                              without_numbers(rows.back().first["name"].str()) == without_numbers(file["name"].str());
    if (!is_like_last) rows.push_back({file});
    ++rows.back().count;
    rows.back().bytes += file["bytes"].integer();
  }
  return rows;
}

}  // namespace

void print_run_facts(const Value& run) {
  print(text("{:<15} {} in {}", "run", count_of(run["saves"].integer(), "save"), printable(run["folder"].str())));
  print(text("{:<15} {} ({})", "trainer", run["trainer"].str(), printable(reason_in(run))));
  const Value& numbers = run["numbers"];
  const std::string& unit = numbers["count"].str();
  const bool has_unit = unit != "unknown" && unit != "place";
  const std::string meaning =
      numbers["count_time"].truthy() ? "count " + (has_unit ? unit : "time") : "may count anything";
  print(text("{:<15} {} ({})", "numbers", meaning, printable(reason_in(numbers))));
  print_names("metrics", run["metrics"]);
  print_names("leftovers", run["leftovers"]);
  if (!run["doubt"].is_null())
    print(text("{:<15} it may hold two trainings: {}", "doubt", printable(run["doubt"].str())));
}

void print_save_tables(const Value& save) {
  print("");
  Table parts({"PART", "OPENS BY", "WHY"});
  for (const Value& part : save["parts"].items()) {
    const char* note = part["moving_average"].truthy() ? " (moving average)" : "";
    parts.add({part["name"].str() + note, part["file"].str(), reason_in(part)});
  }
  parts.print();
  for (const Value& part : save["parts"].items()) {
    if (!part["problem"].is_null()) print(printable(text("{}: {}", part["name"].str(), part["problem"].str())));
  }
  print("");
  Table files({"KIND", "FILE", ">SIZE", "WHY"});
  for (const char* kind : {"model", "state", "side", "unknown"}) {
    for (const FileRow& row : rows_of_kind(save["files"], kind)) {
      const std::string more = row.count > 1 ? text(" and {} more", row.count - 1) : "";
      files.add({kind, row.first["name"].str() + more, human_size(row.bytes), reason_in(row.first)});
    }
  }
  files.print();
}

}  // namespace tensorkeep::cli
