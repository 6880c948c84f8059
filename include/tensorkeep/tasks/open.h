#pragma once

#include <string>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// Opens whatever a user would point at: a file, a TensorFlow prefix or any of its files, a model's folder, a shard
/// index, or a run directory, meaning its newest complete checkpoint. Reads headers only; content decides the format.
Checkpoint open(const std::string& path, const Context& context = {});

struct Entry;
/// One checkpoint of a run. Of a folder of several models, all their tensors.
Checkpoint open_all_parts(Entry entry, const Context& context = {});

/// Whether open() would take `path` for a run directory.
bool is_run(const std::string& path, const Context& context = {});
/// Whether a folder holds a model, which open() takes, and checkpoints too: as Trainer leaves it after save_model().
bool has_model_and_run(const std::string& path, const Context& context = {});

}  // namespace tensorkeep
