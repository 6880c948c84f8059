#pragma once

#include <functional>
#include <string>

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep::orbax {

/// Where arrays of zarr 2 or 3 lie.
struct ArrayStore {
  /// Null if there is nothing under that key.
  std::function<SourcePtr(const std::string& key)> find;
  /// Whether its writer stored every chunk, even one of nothing but the fill value. A missing one is then damage.
  bool is_dense = false;
  /// Of the arrays that have been opened so far.
  std::uint64_t chunks = 0;
  std::uint64_t absent_chunks = 0;
};

/// Reads the array's description and finds its chunks, but reads none of them.
Tensor open_array(ArrayStore& store, const std::string& key);

}  // namespace tensorkeep::orbax
