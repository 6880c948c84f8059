#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "tensorkeep/io/file_system.h"

struct sqlite3_stmt;

namespace tensorkeep {

bool is_sqlite(const Source& file);

/// One row of a query's answer. It and its text are valid only during the call that gets it.
class SqliteRow {
 public:
  explicit SqliteRow(sqlite3_stmt* statement) : statement_(statement) {}

  std::string_view string(int column) const;
  std::int64_t integer(int column) const;
  double real(int column) const;

 private:
  sqlite3_stmt* statement_;
};

/// An SQLite database, with the committed rows of its "-wal" file. All reading goes through a FileSystem, so nothing
/// is written or locked. The schema is not trusted: its views, triggers and virtual tables do not run.
/// Use from one thread at a time.
class SqliteFile {
 public:
  SqliteFile(FileSystem& fs, const std::string& path);
  SqliteFile(const SqliteFile&) = delete;
  SqliteFile& operator=(const SqliteFile&) = delete;
  ~SqliteFile();

  /// `argument` is bound to "?1", if the query has it. Throws Error, or the IoError of the storage.
  void for_each_row(const char* query, std::string_view argument, const std::function<void(const SqliteRow&)>& on_row);

  /// Whether a writer has changed it since it was opened, or is in the middle of a change. If so, what was read may
  /// be a mix of two versions.
  bool was_written_meanwhile() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorkeep
