#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// A LevelDB table, as TensorFlow's checkpoints use it. Every block that is read is checked against its CRC.
/// Throws DamagedError. Safe to share between threads.
class SortedTable {
 public:
  explicit SortedTable(const SourcePtr& file);

  /// Whether the file ends as a table does.
  static bool matches(const Source& file);

  /// Reads only the block that holds the key.
  std::optional<std::string> find(std::string_view key) const;
  void for_each(const std::function<void(std::string_view key, std::string_view value)>& action) const;

 private:
  struct Index;
  SourcePtr file_;
  std::shared_ptr<const Index> index_;
};

std::string build_sorted_table(const std::map<std::string, std::string>& entries);

}  // namespace tensorkeep
