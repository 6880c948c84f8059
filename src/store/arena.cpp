#include "store/arena.h"

#include <set>

#include "core/platform.h"
#include "tensorkeep/store/device.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kAlignment = 64;
constexpr std::uint64_t kArenaUnit = std::uint64_t{2} << 20;

}  // namespace

std::uint64_t Arena::bytes_for(const Checkpoint& state) {
  const std::vector<std::size_t> ties = state.ties();
  std::uint64_t size = 0;
  for (std::size_t i = 0; i < ties.size(); ++i)
    size += ties[i] == i ? round_up(state.tensors[i].source->size(), kAlignment) : 0;
  return size;
}

void Arena::free() {
  places_.clear();
  pin_.reset();
  memory_ = {};
}

Checkpoint Arena::copy(const Checkpoint& state) {
  if (const std::uint64_t needed = bytes_for(state); needed > size()) {
    free();
    memory_ = Buffer(round_up(needed, kArenaUnit));
    // Otherwise, once a data loader has forked, writing to the arena would make a second copy of it.
    platform::keep_from_children(memory_.data(), memory_.size());
  }
  const std::vector<std::size_t> ties = state.ties();
  std::vector<ReadRequest> requests;
  std::uint64_t offset = 0;
  for (std::size_t i = 0; i < ties.size(); ++i) {
    if (ties[i] != i) continue;
    const SourcePtr& source = state.tensors[i].source;
    requests.push_back({source, ByteSpan(memory_.data() + offset, source->size())});
    offset += round_up(source->size(), kAlignment);
  }
  Places places;
  const std::vector<ReadRequest> changed = plan(requests, places);
  // A copy that fails leaves nothing known.
  places_.clear();
  fill(changed);
  places_ = std::move(places);

  Checkpoint copy = state;
  auto request = requests.begin();
  for (std::size_t i = 0; i < ties.size(); ++i) {
    Tensor& tensor = copy.tensors[i];
    if (tensor.strings) tensor.strings = [strings = tensor.strings()] { return strings; };
    if (ties[i] != i) {
      tensor.source = copy.tensors[ties[i]].source;
      continue;
    }
    const ByteSpan place = (request++)->out;
    // Empty tensors share a place, but are not tied.
    tensor.source = place.empty() ? borrowed_source(place) : places_.at({place.data(), place.size()}).snapshot;
  }
  return copy;
}

std::vector<ReadRequest> Arena::plan(const std::vector<ReadRequest>& requests, Places& places) const {
  const auto held_at = [&](ByteSpan place) {
    const auto found = places_.find({place.data(), place.size()});
    return found == places_.end() ? Held() : found->second;
  };
  std::vector<SourcePtr> likely_unchanged;
  for (const auto& [source, place] : requests) {
    if (source->resident() && held_at(place).is_likely_to_stay()) likely_unchanged.push_back(source);
  }
  ContentHashes hashes;
  hashes.take(likely_unchanged);
  std::vector<ReadRequest> changed;
  for (const auto& [source, place] : requests) {
    Held held = held_at(place);
    held.earlier_hash = held.snapshot ? held.snapshot->hash() : "";
    if (held.earlier_hash.empty() || hashes.of(source) != held.earlier_hash) {
      held.snapshot = std::make_shared<Snapshot>(place);
      changed.push_back({source, place});
    }
    places[{place.data(), place.size()}] = std::move(held);
  }
  return changed;
}

/// The devices copy while the cores do.
void Arena::fill(const std::vector<ReadRequest>& requests) {
  std::vector<ReadRequest> from_host;
  std::set<Device*> devices;
  const auto wait_for_devices = [&] {
    for (Device* device : devices) device->wait();
  };
  try {
    for (const ReadRequest& request : requests) {
      const auto* source = dynamic_cast<const DeviceSource*>(request.source.get());
      if (!source) {
        from_host.push_back(request);
        continue;
      }
      if (!pin_) pin_ = source->device().pin(memory_.first(memory_.size()));
      devices.insert(&source->device());
      if (!request.out.empty()) source->start_copy(request.out);
    }
    read_in_parallel(from_host, {});
  } catch (...) {
    wait_for_devices();
    throw;
  }
  wait_for_devices();
}

}  // namespace tensorkeep
