#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "conventions/numbered_name.h"
#include "tensorkeep/facts/listing.h"

namespace tensorkeep {

/// Names by their NumberedName::series.
using SeriesMap = std::map<std::string, std::vector<NumberedName>>;

inline bool is_lone(const SeriesMap::value_type& series) { return series.second.size() == 1; }

/// A folder that may be a run, with its names sorted by what they look like. No weights have been opened.
/// A file that a format or another save owns is a companion of that, and in no series.
struct RunFolder {
  RunFolder(FileSystem& file_system, std::string folder, const RunOptions& run_options);

  FileSystem& fs;
  const std::string path;
  const RunOptions& options;
  /// All that are not hidden, sorted.
  std::vector<std::string> names;

  /// "epoch_3.pt".
  SeriesMap series;
  /// "last.pt" and "best_epoch3.pt"; those with numbers are also in `numbered_aliases`.
  std::vector<std::string> aliases;
  SeriesMap numbered_aliases;
  /// "optimizer_3.pt".
  SeriesMap state_series;
  /// For each name in a series or among the aliases.
  std::map<std::string, FileInfo> infos;
  std::map<std::string, std::vector<std::string>> companions;
  /// For those that their format knows to be unfinished: what is missing.
  std::map<std::string, std::string> lacks;

  bool has(std::string_view name) const;
  /// Whether one of a series' saves is a folder that holds `file`.
  bool any_save_has(const std::string& series_name, std::string_view file) const;
  /// The first name, of a series or an alias, that passes the test. Empty if none does.
  template <class Test>
  std::string find_save(const Test& test) const {
    for (const auto& one : infos) {
      if (test(one.first)) return one.first;
    }
    return "";
  }
};

}  // namespace tensorkeep
