#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// An append-only list of small records that many processes share, built on create-if-absent alone.
/// Record N is the file that first took the name N, so all readers agree on one order, and whoever appends has seen
/// everything before. Full blocks of records are packed into one file, so reading stays fast. docs/run-format.md
/// gives the details. Use from one thread at a time.
class Journal {
 public:
  using Record = std::vector<std::string>;
  /// Gets each record once, in order. A damaged or missing one comes with no fields.
  using Apply = std::function<void(const Record&)>;

  Journal(FileSystem& fs, std::string folder, Apply apply)
      : fs_(fs), folder_(std::move(folder)), apply_(std::move(apply)) {}

  /// Applies the records that have come since the last call.
  void refresh();

  /// Durably appends what `compose` returns, and applies it. If others have appended meanwhile, their records are
  /// applied and `compose` is asked again. Returns false if it returns nothing. `version` is the first version of the
  /// format whose readers may act on a journal that has this record.
  bool append(const std::function<std::optional<Record>()>& compose, int version = 1);

  /// The highest of its records' versions.
  int version() const { return version_; }
  /// How many records have been applied.
  std::uint64_t length() const { return next_; }

  /// Removes what crashes have left.
  void tidy();

 private:
  std::string record_path(std::uint64_t number) const;
  std::string pack_path(std::uint64_t block) const;
  std::vector<std::string> read_records(std::uint64_t listed_end);
  bool claim(const std::string& line);
  void consume(std::string_view line);
  bool apply_next(std::string_view line);
  void consume_pack(std::string_view pack);
  void pack_full_blocks();

  FileSystem& fs_;
  std::string folder_;
  Apply apply_;
  std::uint64_t next_ = 0;
  int version_ = 1;
  /// The lines so far of each block that has no pack.
  std::map<std::uint64_t, std::string> unpacked_;
};

}  // namespace tensorkeep
