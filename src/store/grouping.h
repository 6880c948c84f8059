#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "formats/manifest.h"
#include "io/content_hash.h"

namespace tensorkeep {

/// A smaller file is quicker written again than linked.
inline constexpr std::uint64_t kSmallestReusedBytes = 64 << 10;

/// The tensors of one file.
struct TensorGroup {
  Holds holds = Holds::kOther;
  std::string part;
  bool is_unchanged = false;
  std::vector<Tensor> tensors;
};

/// Sorts a rank's tensors into files, save after save: by kind, and those that have stopped changing apart, in files
/// that stay the same for as long as their tensors do.
class Grouping {
 public:
  explicit Grouping(int rank) : rank_(rank) {}

  bool has_seen_a_save() const { return has_seen_a_save_; }
  /// Goes on from a step that another process saved.
  void learn_from(const Value& manifest);

  /// By the files' names. Of tied tensors it takes the first. Takes the hashes of all that may be unchanged.
  std::map<std::string, TensorGroup> group(const Checkpoint& state, ContentHashes& hashes);

 private:
  struct History {
    /// Of a few KiB, which show most changes at no cost; and of all, unless those did.
    std::string sample;
    std::string hash;
    int saves_unchanged = 0;
    /// How many it takes to be set apart. A tensor that changes now and then must not spoil a large file each time.
    int saves_needed = 1;
    /// The file of unchanged tensors that it lay in, if any.
    std::string file;
  };
  using Histories = std::unordered_map<std::string, History>;

  Histories observe(const std::vector<const Tensor*>& tensors, ContentHashes& hashes) const;
  void keep_only_intact_files(Histories& histories) const;
  void start_files(const std::string& stem, const std::vector<const Tensor*>& tensors, Histories& histories) const;

  int rank_;
  bool has_seen_a_save_ = false;
  Histories histories_;
};

}  // namespace tensorkeep
