#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/observer.h"
#include "tensorkeep/core/source.h"

namespace tensorkeep {

struct FileInfo {
  bool is_directory = false;
  bool is_link = false;  ///< The other fields describe the link's target.
  std::uint64_t size = 0;
  double modified = 0;  ///< Unix seconds.
  /// Equal for two names of one file.
  std::string identity;
  /// In a bucket, whose times are coarse: what changes when the object is replaced.
  std::string revision;
};

/// A file in the making. Nobody sees it until commit(); destroying it before that leaves nothing behind.
class OutputFile {
 public:
  OutputFile() = default;
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  virtual ~OutputFile() = default;

  virtual std::size_t part_size() const = 0;

  /// Writes one part: `offset` is a multiple of part_size(), and only the last part is shorter.
  /// Each is written once. Several may be under way at a time, from different threads.
  virtual void write(std::uint64_t offset, ByteView part) = 0;
  /// If so, the parts must come one at a time, from first to last.
  virtual bool needs_order() const { return false; }

  /// Makes the bytes durable, after the last write(). All that can run out of space happens by now.
  virtual void flush() = 0;

  /// Gives the flushed file its name, atomically and durably. Without `replace`, returns false if the name is taken.
  virtual bool commit(bool replace) = 0;
};

/// All that the library asks of storage. It fits a bucket: there is no rename, no append and no lock.
/// Methods throw IoError, and may be called from several threads at once. Always held by a shared_ptr.
class FileSystem : public std::enable_shared_from_this<FileSystem> {
 public:
  FileSystem() = default;
  FileSystem(const FileSystem&) = delete;
  FileSystem& operator=(const FileSystem&) = delete;
  virtual ~FileSystem() = default;

  /// Nothing if it does not exist. Any other failure throws: an unreadable folder is not an empty one.
  virtual std::optional<FileInfo> stat(const std::string& path) = 0;
  /// The names in a folder, sorted. Empty if it does not exist.
  virtual std::vector<std::string> list(const std::string& folder) = 0;
  /// The Source keeps giving this version of the file, or fails in verify().
  virtual SourcePtr open(const std::string& path) = 0;
  /// Makes the folders above `path` as needed.
  virtual std::unique_ptr<OutputFile> create(const std::string& path, std::uint64_t size) = 0;
  /// Removes a file, or a folder with all in it. Follows no link. A missing path is fine.
  virtual void remove(const std::string& path) = 0;
  /// Makes earlier removals from `folder` durable.
  virtual void flush_removals(const std::string& folder) = 0;

  /// Gives a file a second name, durably, without its bytes passing through us: by a hard link, or by a copy inside a
  /// bucket. Returns false where that cannot be done.
  virtual bool clone(const std::string& /*from*/, const std::string& /*to*/) { return false; }
  /// Names the flushed `files` and removes the `obsolete`, all below `folder`, so that a crash leaves all of the old or
  /// all of the new. Returns false, with nothing changed, where that cannot be done.
  virtual bool commit_together(const std::string& /*folder*/, const std::vector<OutputFile*>& /*files*/,
                               const std::vector<std::string>& /*obsolete*/) {
    return false;
  }
  /// Removes what dead processes had begun to write in `folder`. What cannot be removed is left.
  virtual void clear_partial_outputs(const std::string& /*folder*/) {}

  bool exists(const std::string& path) { return stat(path).has_value(); }
  bool is_file(const std::string& path);
  bool is_directory(const std::string& path);
  bool is_link(const std::string& path) { return stat(path).value_or(FileInfo()).is_link; }
  /// A small file's content. Throws Error if it is over the limit on headers.
  virtual std::string read(const std::string& path);
  std::optional<std::string> read_if_present(const std::string& path);
  /// Writes a small file, atomically and durably. Without `replace`, returns false if the name is taken.
  bool write(const std::string& path, std::string_view content, bool replace);
};

std::shared_ptr<FileSystem> local_file_system();

/// Paths go to the local file system, and URLs to what set_remote_file_system() was given.
std::shared_ptr<FileSystem> default_file_system();
/// Call it before any other thread uses the library. The Python package does so, with fsspec.
void set_remote_file_system(std::shared_ptr<FileSystem> remote);

/// Where an operation finds its files, and who follows it.
struct Context : Observer {
  std::shared_ptr<FileSystem> fs = default_file_system();

  Context without_notes() const { return {{on_progress}, fs}; }
};

}  // namespace tensorkeep
