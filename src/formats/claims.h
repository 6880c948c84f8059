#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/evidence.h"
#include "tensorkeep/io/file_system.h"

// The files in a folder that a format owns, and that are therefore never checkpoints of their own.

namespace tensorkeep {

struct Claim {
  /// The file that opens them all. Like `others`, it is a path within the folder.
  std::string main;
  std::vector<std::string> others;
  Reason reason;
  /// Set if we know the format but do not read it: why it cannot be opened.
  std::string refusal;
  /// Set if a file that the format needs is not there.
  std::string lack;
  /// Whether it is one of our own steps, beside which nothing else is a model.
  bool is_run_step = false;
  /// Whether only its content tells a model from an optimizer or a generator's keys.
  bool may_be_state = false;
  /// Whether it is known to be no model, so that `lack` only stops a resume.
  bool is_state = false;
};

/// Reads indexes of shards, but no weights. `names` are the folder's, sorted.
std::vector<Claim> find_claims(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names);

/// The file that opens the checkpoint of which `path` is a file or a prefix. Nothing if there is none.
std::optional<std::string> main_file_of(FileSystem& fs, const std::string& path);

/// The path and the content of the file by which a framework finds a checkpoint in a folder, if it needs one.
std::optional<std::pair<std::string, std::string>> pointer_to(const std::string& main_file);

/// What users and frameworks call the checkpoint that `main_file` opens: "ckpt-5" for "ckpt-5.index".
std::string usual_path_of(const std::string& main_file);

}  // namespace tensorkeep
