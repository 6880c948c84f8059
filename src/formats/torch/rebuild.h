#pragma once

#include <functional>

#include "io/cursor.h"
#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep::torch {

/// A storage, as a persistent id names it.
struct StorageId {
  std::string key;
  DType dtype;
  std::uint64_t bytes;
  /// Very old files may name a part of the storage: its first element and length.
  Value window;

  static StorageId from(const Value& persistent_id);
};

/// The stored bytes of the storage with a key.
using OpenStorage = std::function<SourcePtr(const std::string& key)>;

/// read_pickle(), for a tree whose arrays rebuild() will turn into tensors.
Value unpickle(Cursor& in);

/// Turns an unpickled value into a tree and tensors: the calls that would rebuild tensors and NumPy arrays become
/// leaves, each remembering how it was stored.
Checkpoint rebuild(const Value& unpickled, const OpenStorage& open_storage, bool big_endian);

}  // namespace tensorkeep::torch
