#pragma once

#include <string>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// Opens whatever a user would point at: a file, a TensorFlow prefix or any of its files, a model's folder, a shard
/// index, or a run directory, meaning its newest complete checkpoint. Reads headers only; content decides the format.
/// Of a folder with several models it takes the main one, and notes the others; open_edited() takes any.
Checkpoint open(const std::string& path, const Context& context = {});

/// Whether open() would take `path` for a run directory.
bool is_run(const std::string& path, const Context& context = {});

}  // namespace tensorkeep
