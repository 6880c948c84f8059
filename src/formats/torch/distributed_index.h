#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"

// The ".metadata" of a distributed checkpoint. It has three records for each rank's piece of each tensor, and so
// millions.

namespace tensorkeep::torch {

/// Where a whole torch.save zip lies, inside a rank's file.
struct StoredRange {
  Value file;
  std::int64_t offset = 0;
  std::int64_t size = 0;
};

struct StoredChunk {
  Shape start;
  Shape shape;
  StoredRange range;
};

struct IndexEntry {
  std::string name;
  /// The keys that the flat name stands for. May be null.
  Value keys;
  /// Nothing for a value that is no tensor, and has one chunk.
  std::optional<DType> dtype;
  Shape shape;
  /// Without the empty ones.
  std::vector<StoredChunk> chunks;
};

bool starts_like_distributed_index(std::string_view head);
std::vector<IndexEntry> read_distributed_index(const SourcePtr& file);

}  // namespace tensorkeep::torch
