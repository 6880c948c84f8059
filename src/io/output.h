#pragma once

#include <functional>
#include <string>
#include <vector>

#include "io/layout.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

struct PlannedFile {
  std::string path;
  /// Called when the file's turn comes, so that it may hold the checksums of those before it.
  std::function<Layout()> layout;
};

/// The files of one output. The last one makes the others visible: an index or a manifest.
struct OutputPlan {
  std::vector<PlannedFile> files;
  std::uint64_t bytes = 0;
  /// Says which other names in the last file's folder would be taken for parts of this output, as old shards would.
  std::function<bool(const std::string& name)> supersedes;
  /// Files that would make such parts visible, as an old index would.
  std::vector<std::string> old_main_files;

  /// The outputs that were put in front of this one by prepend(): the file that makes each visible, and its rule.
  std::vector<std::pair<std::string, std::function<bool(const std::string& name)>>> inner;

  /// Makes another output a part of this one, so that the files of both are flushed before any gets its name.
  void prepend(OutputPlan other);
  void add(std::string path, Layout layout);
  void add_later(std::string path, std::function<Layout()> layout) {
    files.push_back({std::move(path), std::move(layout)});
  }
};

struct Overwrite {
  bool allowed = false;
  /// Files that must not be replaced even so.
  std::vector<std::string> inputs;
  /// The caller has just chosen the folder's name, so nothing in it needs a look. In a bucket, each is a request.
  bool is_new_folder = false;
};

/// Whoever finds a stray folder named "~" may well type `rm -r ~`.
void refuse_unexpanded_home(const std::string& path, FileSystem& fs);

/// Throws what write_output() would before it begins. Returns the old files that the output supersedes.
std::vector<std::string> require_writable(const OutputPlan& plan, const Overwrite& overwrite, FileSystem& fs);

/// Writes, verifies and flushes every file, and only then gives them their names. After an error or a cancellation
/// before that, nothing has changed.
void write_output(const OutputPlan& plan, const Overwrite& overwrite, const Context& context);

}  // namespace tensorkeep
