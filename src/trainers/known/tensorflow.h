#pragma once

#include "trainers/trainer.h"

namespace tensorkeep {

/// Prefixes such as "ckpt-3", each with an index and data files, and the state file "checkpoint".
class TensorFlowTrainer : public Trainer {
 public:
  std::string_view name() const override { return "TensorFlow"; }
  std::optional<Reason> recognise(const RunFolder& folder) const override;
  void list(const RunFolder& folder, Listing& listing) const override;
  void read_records(FileSystem& fs, Listing& listing) const override;
  /// Takes them out of the state file first.
  void remove(FileSystem& fs, const Listing& listing, const std::vector<Entry>& saves,
              const RunOptions& options) const override;
};

}  // namespace tensorkeep
