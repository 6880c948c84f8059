#include "containers/pickle_untangler.h"

#include <algorithm>

#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::pickle {
namespace {

// About what each takes in memory. They are fixed, so that the same files open on every system.
constexpr std::uint64_t kMemoryOfValue = 32;
constexpr std::uint64_t kMemoryOfContainer = 256;
/// Text is written out with escapes, and bytes as hexadecimal.
constexpr std::uint64_t kMemoryOfTextByte = 2;

bool holds_text(const Value& value) {
  return value.kind() >= Value::Kind::kString && value.kind() <= Value::Kind::kClass;
}

}  // namespace

void Untangler::untangle(Value& root, const Size& stored) {
  const std::uint64_t unshared =
      stored.values * kMemoryOfValue + stored.containers * kMemoryOfContainer + stored.bytes * kMemoryOfTextByte;
  most_memory_ = limits::kSharingRatio * unshared + limits::kSharingBytes;
  Extent extent;
  enter(root, 0, extent);
}

void Untangler::enter(Value& value, int depth, Extent& parent) {
  ++parent.values;
  parent.memory += kMemoryOfValue + (holds_text(value) ? value.str().size() * kMemoryOfTextByte : 0);
  if (!value.has_node()) return check(0, parent);
  Value::Node& node = value.node();
  Extent alone;
  const auto known = shared_.find(&node);
  Extent& own = known == shared_.end() ? alone : known->second;
  if (node.identity == 0) {
    check(depth, own);
    node.identity = kReached;
    enter_children(value, depth, own);
  } else if (node.identity == kReached) {
    node.identity |= ++identities_;
  }
  if (!own.finished) {
    value = Value::back_reference(node.identity & ~kReached);
    return;
  }
  parent.values += own.values;
  parent.memory += own.memory;
  parent.height = std::max(parent.height, own.height + 1);
  check(depth + own.height, parent);
}

void Untangler::enter_children(const Value& value, int depth, Extent& extent) {
  Value::Node& node = value.node();
  const auto child = [&](Value& one) { enter(one, depth + 1, extent); };
  // In the order of writing, so that a back reference always names something that has been started.
  if (node.instance) {
    child(node.instance->type);
    child(node.instance->arguments);
  }
  std::ranges::for_each(node.items, child);
  for (auto& [key, entry] : node.entries) {
    child(key);
    child(entry);
  }
  if (node.instance) child(node.instance->state);
  if (borrowed_bytes_ && value.is(Value::Kind::kObject))
    extent.memory -= std::min(extent.memory, borrowed_bytes_(value) * kMemoryOfTextByte);
  extent.memory += kMemoryOfContainer;
  extent.finished = true;
}

void Untangler::check(int depth, const Extent& extent) const {
  if (depth > limits::kNesting) fail("the pickle nests deeper than the limit of {}", limits::kNesting);
  if (extent.memory > most_memory_) {
    fail("the pickle's shared parts expand past the limit: {} times its own size in memory, plus {}",
         limits::kSharingRatio, human_size(limits::kSharingBytes));
  }
  if (extent.values > limits::kValues)
    fail("the pickle's shared parts expand past the limit of {} values", limits::kValues);
}

}  // namespace tensorkeep::pickle
