#pragma once

#include <cstdint>
#include <unordered_map>
#include <utility>

#include "containers/pickle.h"
#include "containers/pickle_limits.h"
#include "tensorkeep/core/value.h"

namespace tensorkeep::pickle {

/// Cuts the cycles in what a pickle built, and checks what its shared parts will cost. Whatever edits, prints or
/// converts the tree makes a copy of such a part for each place that names it.
class Untangler {
 public:
  /// Marks a node's identity while the reader lives: the result holds this node.
  static constexpr std::uint32_t kReached = 0x8000'0000;

  explicit Untangler(BorrowedBytes borrowed_bytes = {}) : borrowed_bytes_(std::move(borrowed_bytes)) {}

  /// Only what was pushed a second time can be met twice.
  void may_be_shared(const Value& value) {
    if (value.has_node()) shared_.try_emplace(&value.node());
  }

  /// `stored` is the size of the pickle, in which each part stands once. Throws Error past a limit.
  void untangle(Value& root, const Size& stored);

 private:
  /// Of a value with all its shared parts copied.
  struct Extent {
    std::uint64_t values = 0;
    std::uint64_t memory = 0;
    int height = 0;
    bool finished = false;
  };

  void enter(Value& value, int depth, Extent& parent);
  void enter_children(const Value& value, int depth, Extent& extent);
  void check(int depth, const Extent& extent) const;

  BorrowedBytes borrowed_bytes_;
  std::uint64_t most_memory_ = 0;
  std::unordered_map<const Value::Node*, Extent> shared_;
  std::uint32_t identities_ = 0;
};

}  // namespace tensorkeep::pickle
