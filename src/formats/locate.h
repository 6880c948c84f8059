#pragma once

#include <optional>
#include <string>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// The file that opens the checkpoint at `path`, which may be a file, a TensorFlow prefix or any file of one, or a
/// model's folder. Nothing if there is no such path, or it is some other folder.
std::optional<std::string> find_main_file(FileSystem& fs, const std::string& path);

/// find_main_file(), or else a folder's one checkpoint file, not counting optimizer and scheduler files.
std::optional<std::string> find_checkpoint(FileSystem& fs, const std::string& path);

/// find_checkpoint(), or else "model.ckpt" or the model in the one subfolder. That may as well be a whole training, so
/// it is for reading only, and never says what a run may prune.
std::optional<std::string> find_model_among_parts(FileSystem& fs, const std::string& path);

/// The files in `folder` that would be opened for it in preference to one named `name`.
std::vector<std::string> files_preferred_to(FileSystem& fs, const std::string& folder, std::string_view name);

/// Whether a name is that of training state kept beside a model, such as "optimizer.pt".
bool is_training_state(std::string_view name);

/// Whether a file's name suggests weights. Only for choosing among a folder's files: content decides the format.
bool has_checkpoint_extension(std::string_view name);

}  // namespace tensorkeep
