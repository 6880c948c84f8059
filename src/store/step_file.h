#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "formats/manifest.h"
#include "io/checksummed.h"
#include "io/layout.h"

namespace tensorkeep {

/// What a manifest says of a file, and of the tensors in it, that is known only once their bytes have been read.
struct FileChecksums {
  struct OfTensor {
    std::uint64_t offset = 0;
    std::vector<std::uint32_t> blocks;
    bool is_weight = false;
    bool diverged = false;
  };

  std::uint32_t checksum = 0;
  std::uint64_t checked_size = 0;
  std::unordered_map<std::string, OfTensor> tensors;
};

/// One file of a step, laid out but not yet read.
class StepFile {
 public:
  /// Safetensors. `framework` is the tag that loaders look for, or empty.
  StepFile(const std::vector<Tensor>& tensors, Holds holds, std::string_view framework);
  /// A side file.
  explicit StepFile(const SourcePtr& content);

  const Layout& layout() const { return layout_; }
  /// Empty for a side file.
  const std::string& header() const { return header_; }
  /// Costs nothing once the layout has been written.
  FileChecksums checksums() const;

 private:
  class Watched;
  struct Outgoing {
    std::shared_ptr<const Watched> watched;
    std::vector<ChecksummedPtr> blocks;
    std::uint64_t offset = 0;
  };

  /// The tensor as the file holds it: as bytes, if safetensors has no such dtype.
  Tensor prepare(Tensor tensor, Holds holds);

  Layout layout_;
  std::string header_;
  ChecksummedPtr side_file_;
  std::unordered_map<std::string, Outgoing> tensors_;
};

}  // namespace tensorkeep
