#include "containers/sqlite.h"

#include <sqlite3.h>

#include <cerrno>
#include <cstring>
#include <exception>
#include <utility>

#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A query may take this many of SQLite's instructions for each byte of the database. A scan takes less than one.
constexpr std::uint64_t kInstructionsPerByte = 20;
constexpr int kInstructionsPerCheck = 1000;

/// The files of one database. Those that do not exist are null.
struct DatabaseFiles {
  SourcePtr main;
  SourcePtr write_ahead_log;
  SourcePtr rollback_journal;
  /// An exception cannot pass through SQLite, so it waits here.
  std::exception_ptr read_failure;
};

/// SQLite allocates this, and knows only its first member.
struct OpenDatabaseFile {
  sqlite3_file base;
  DatabaseFiles* files;
  const Source* source;

  static OpenDatabaseFile& from(sqlite3_file* file) { return *reinterpret_cast<OpenDatabaseFile*>(file); }
  std::uint64_t size() const { return source ? source->size() : 0; }
};

int read_database_file(sqlite3_file* file, void* buffer, int size, sqlite3_int64 offset) {
  const OpenDatabaseFile& opened = OpenDatabaseFile::from(file);
  const auto start = static_cast<std::uint64_t>(offset);
  const auto wanted = static_cast<std::size_t>(size);
  const std::size_t present = std::min<std::uint64_t>(wanted, opened.size() - std::min(start, opened.size()));
  auto* bytes = static_cast<std::byte*>(buffer);
  try {
    if (present > 0) opened.source->read(start, {bytes, present});
  } catch (...) {
    opened.files->read_failure = std::current_exception();
    return SQLITE_IOERR_READ;
  }
  std::memset(bytes + present, 0, wanted - present);
  return present == wanted ? SQLITE_OK : SQLITE_IOERR_SHORT_READ;
}

constexpr sqlite3_io_methods kReadOnlyMethods = {
    .iVersion = 1,
    .xClose = [](sqlite3_file*) { return SQLITE_OK; },
    .xRead = read_database_file,
    .xWrite = [](sqlite3_file*, const void*, int, sqlite3_int64) { return SQLITE_READONLY; },
    .xTruncate = [](sqlite3_file*, sqlite3_int64) { return SQLITE_READONLY; },
    .xSync = [](sqlite3_file*, int) { return SQLITE_OK; },
    .xFileSize =
        [](sqlite3_file* file, sqlite3_int64* size) {
          *size = static_cast<sqlite3_int64>(OpenDatabaseFile::from(file).size());
          return SQLITE_OK;
        },
    .xLock = [](sqlite3_file*, int) { return SQLITE_OK; },
    .xUnlock = [](sqlite3_file*, int) { return SQLITE_OK; },
    .xCheckReservedLock =
        [](sqlite3_file*, int* is_reserved) {
          *is_reserved = 0;
          return SQLITE_OK;
        },
    .xFileControl = [](sqlite3_file*, int, void*) { return SQLITE_NOTFOUND; },
    .xSectorSize = [](sqlite3_file*) { return 512; },
    .xDeviceCharacteristics = [](sqlite3_file*) { return 0; },
};

const Source* database_file_named(sqlite3_vfs* system, std::string_view name) {
  const auto& files = *static_cast<DatabaseFiles*>(system->pAppData);
  if (name.ends_with("-wal")) return files.write_ahead_log.get();
  if (name.ends_with("-journal")) return files.rollback_journal.get();
  return files.main.get();
}

int open_database_file(sqlite3_vfs* system, const char* name, sqlite3_file* file, int /*flags*/, int* granted) {
  file->pMethods = nullptr;
  // A file without a name is a temporary one.
  if (!name) return SQLITE_CANTOPEN;
  OpenDatabaseFile::from(file) = {.base = {&kReadOnlyMethods},
                                  .files = static_cast<DatabaseFiles*>(system->pAppData),
                                  .source = database_file_named(system, name)};
  if (granted) *granted = SQLITE_OPEN_READONLY;
  return SQLITE_OK;
}

/// SQLite's own system, for the time and random numbers, with our files in place of the disk's.
sqlite3_vfs system_over(DatabaseFiles& files, const std::string& name) {
  sqlite3_vfs system = *sqlite3_vfs_find(nullptr);
  system.szOsFile = sizeof(OpenDatabaseFile);
  system.zName = name.c_str();
  system.pAppData = &files;
  system.xOpen = open_database_file;
  system.xDelete = [](sqlite3_vfs*, const char*, int) { return SQLITE_OK; };
  system.xAccess = [](sqlite3_vfs* self, const char* path, int, int* exists) {
    const Source* source = database_file_named(self, path);
    *exists = source && source->size() > 0 ? 1 : 0;
    return SQLITE_OK;
  };
  system.xFullPathname = [](sqlite3_vfs*, const char* path, int size, char* whole) {
    sqlite3_snprintf(size, whole, "%s", path);
    return SQLITE_OK;
  };
  return system;
}

/// A live writer's journal comes and goes.
SourcePtr open_journal_if_present(FileSystem& fs, const std::string& path) {
  try {
    return fs.is_file(path) ? fs.open(path) : nullptr;
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
    return nullptr;
  }
}

}  // namespace

bool is_sqlite(const Source& file) {
  constexpr std::string_view kMagic = "SQLite format 3";
  return file.size() > kMagic.size() && read_range(file, 0, kMagic.size()) == kMagic;
}

std::string_view SqliteRow::string(int column) const {
  const auto* characters = reinterpret_cast<const char*>(sqlite3_column_text(statement_, column));
  if (!characters) return {};
  return {characters, static_cast<std::size_t>(sqlite3_column_bytes(statement_, column))};
}

std::int64_t SqliteRow::integer(int column) const { return sqlite3_column_int64(statement_, column); }

double SqliteRow::real(int column) const { return sqlite3_column_double(statement_, column); }

struct SqliteFile::State {
  DatabaseFiles files;
  std::string system_name = "tensorkeep-" + random_token();
  sqlite3_vfs system = system_over(files, system_name);
  sqlite3* database = nullptr;
  std::uint64_t checks_left = 0;
  bool met_unfinished_change = false;

  State() { sqlite3_vfs_register(&system, 0); }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    sqlite3_close(database);
    sqlite3_vfs_unregister(&system);
  }

  void check(int status) {
    if (status == SQLITE_OK || status == SQLITE_DONE) return;
    if (files.read_failure) std::rethrow_exception(std::exchange(files.read_failure, nullptr));
    if (status == SQLITE_INTERRUPT) fail("the database takes far more work to read than its size explains");
    if (status == SQLITE_READONLY || status == SQLITE_CANTOPEN) {
      met_unfinished_change = true;
      fail("the database is in the middle of a change\n  hint: if its writer has ended, open it once with sqlite3");
    }
    fail("the database cannot be read: {}", printable(sqlite3_errmsg(database)));
  }

  void allow_work_for_one_query() {
    const std::uint64_t bytes = files.main->size() + (files.write_ahead_log ? files.write_ahead_log->size() : 0);
    checks_left = 1000 + bytes * kInstructionsPerByte / kInstructionsPerCheck;
  }

  void distrust_schema() {
    sqlite3_db_config(database, SQLITE_DBCONFIG_DEFENSIVE, 1, nullptr);
    sqlite3_db_config(database, SQLITE_DBCONFIG_TRUSTED_SCHEMA, 0, nullptr);
    sqlite3_db_config(database, SQLITE_DBCONFIG_ENABLE_VIEW, 0, nullptr);
    sqlite3_db_config(database, SQLITE_DBCONFIG_ENABLE_TRIGGER, 0, nullptr);
    sqlite3_drop_modules(database, nullptr);
    sqlite3_limit(database, SQLITE_LIMIT_LENGTH, limits::kSqliteValueBytes);
    const auto is_out_of_work = [](void* self) { return static_cast<State*>(self)->checks_left-- == 0 ? 1 : 0; };
    sqlite3_progress_handler(database, kInstructionsPerCheck, is_out_of_work, this);
  }
};

SqliteFile::SqliteFile(FileSystem& fs, const std::string& path) : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.files.main = fs.open(path);
  state.files.write_ahead_log = open_journal_if_present(fs, path + "-wal");
  state.files.rollback_journal = open_journal_if_present(fs, path + "-journal");
  state.check(sqlite3_open_v2("database", &state.database, SQLITE_OPEN_READONLY | SQLITE_OPEN_NOMUTEX,
                              state.system_name.c_str()));
  sqlite3_db_config(state.database, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
  state.distrust_schema();
  state.allow_work_for_one_query();
  // With the exclusive mode, the index of the write-ahead log is built in memory, and needs no "-shm" file.
  state.check(sqlite3_exec(state.database, "PRAGMA locking_mode = EXCLUSIVE; PRAGMA cell_size_check = ON", nullptr,
                           nullptr, nullptr));
}

SqliteFile::~SqliteFile() = default;

void SqliteFile::for_each_row(const char* query, std::string_view argument,
                              const std::function<void(const SqliteRow&)>& on_row) {
  state_->allow_work_for_one_query();
  sqlite3_stmt* prepared = nullptr;
  state_->check(sqlite3_prepare_v2(state_->database, query, -1, &prepared, nullptr));
  const std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_finalize)> statement(prepared, sqlite3_finalize);
  if (sqlite3_bind_parameter_count(prepared) > 0)
    state_->check(sqlite3_bind_text(prepared, 1, argument.data(), static_cast<int>(argument.size()), nullptr));
  int status = sqlite3_step(prepared);
  for (; status == SQLITE_ROW; status = sqlite3_step(prepared)) on_row(SqliteRow(prepared));
  state_->check(status);
}

bool SqliteFile::was_written_meanwhile() const {
  try {
    state_->files.main->verify();
    return state_->met_unfinished_change;
  } catch (const Error&) {
    return true;
  }
}

}  // namespace tensorkeep
