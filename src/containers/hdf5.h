#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/dtype.h"
#include "tensorkeep/core/source.h"
#include "tensorkeep/core/value.h"

// libhdf5 crashes or hangs on some damaged files, so it runs in the worker program `tensorkeep-h5`. The worker deals
// with the structure; the bytes of contiguous datasets are read and written here.

namespace tensorkeep {

inline bool looks_like_hdf5(std::string_view head) { return head.starts_with("\x89HDF\r\n\x1a\n"); }

/// An attribute, or a dataset's type and shape.
struct Hdf5Array {
  std::string name;
  DType dtype = DType::kString;
  Shape shape;
  std::vector<std::string> strings;
  bool fixed_width = false;  ///< How the strings are stored.
  std::string numbers;       ///< Of an attribute.

  static Hdf5Array of_string(std::string name, std::string content);
  static Hdf5Array of_strings(std::string name, std::vector<std::string> content);
};

/// A group or a dataset.
struct Hdf5Node {
  std::string path;  ///< With no leading slash; empty for the root.
  std::vector<Hdf5Array> attributes;
  std::optional<Hdf5Array> dataset;
  /// Where a dataset's bytes are, if they lie in one piece.
  std::optional<std::uint64_t> offset;
  bool big_endian = false;
  SourcePtr data;

  const Hdf5Array* attribute(std::string_view name) const;
  /// A string attribute, or empty.
  std::string text_of(std::string_view name) const;
  void set(Hdf5Array attribute);
  void erase(std::string_view name);
};

/// Lists a file, parents first. `content` is its bytes. If they lie unchanged in a local file, `holder` is that file
/// and `offset` their place in it; otherwise they are copied to a temporary file. Throws DamagedError.
std::vector<Hdf5Node> read_hdf5(const SourcePtr& content, const SourcePtr& holder, std::uint64_t offset);

/// The bytes of a file with these nodes. Missing parent groups are made.
SourcePtr build_hdf5(const std::vector<Hdf5Node>& nodes);

/// How nodes travel to and from the worker.
std::string encode_nodes(const std::vector<Hdf5Node>& nodes);
std::vector<Hdf5Node> decode_nodes(const SourcePtr& encoded);

}  // namespace tensorkeep
